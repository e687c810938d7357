#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/model/manifest.hpp>

/// A transformer of about 128 times as much width as depth. Its blocks are its units, and its embedding is one more.
inline zerocore::Manifest transformer_of(double parameters) {
  const auto total = static_cast<std::int64_t>(parameters);
  const std::int64_t units = 1 + std::llround(std::cbrt(parameters / (12 * 128 * 128)));
  zerocore::Manifest manifest;
  for (std::int64_t u = 0; u < units; ++u) {
    const zerocore::UnitId unit = manifest.add_unit(std::to_string(u));
    const std::int64_t twelfth = total / units / 24 * 2;
    const std::int64_t rest = u + 1 < units ? 4 * twelfth : total - manifest.element_count() - 8 * twelfth;
    for (const std::int64_t size : {3 * twelfth, twelfth, 4 * twelfth, rest}) {
      const std::int64_t rows = 2 - size % 2;  // Only matrices are quantised.
      manifest.add(unit, {.name = std::to_string(manifest.parameter_count()), .shape = {rows, size / rows}});
    }
  }
  return manifest;
}

/// "model.layers.3.mlp.weight" is in the unit "model.layers.3". A name without a number is a unit by itself.
inline std::string unit_of(const std::string& name) {
  for (std::size_t begin = 0, dot = 0; (dot = name.find('.', begin)) != std::string::npos; begin = dot + 1) {
    if (dot > begin && name.find_first_not_of("0123456789", begin) == dot) return name.substr(0, dot);
  }
  return name;
}

inline zerocore::Manifest manifest_of(const std::vector<zerocore::ParamSpec>& tensors) {
  zerocore::Manifest manifest;
  std::map<std::string, zerocore::UnitId> units;
  for (const zerocore::ParamSpec& tensor : tensors) {
    const auto [unit, is_new] = units.try_emplace(unit_of(tensor.name));
    if (is_new) unit->second = manifest.add_unit(unit->first);
    manifest.add(unit->second, tensor);
  }
  return manifest;
}

/// With a layer's two norms. Keys and values are 1,024 wide.
inline std::vector<zerocore::ParamSpec> attention(std::int64_t width) {
  return {{"input_layernorm", {width}}, {"q_proj", {width, width}}, {"k_proj", {1024, width}},
          {"v_proj", {1024, width}},    {"o_proj", {width, width}}, {"post_attention_layernorm", {width}}};
}

inline std::vector<zerocore::ParamSpec> feed_forward(std::int64_t width, std::int64_t hidden) {
  return {{"gate_proj", {hidden, width}}, {"up_proj", {hidden, width}}, {"down_proj", {width, hidden}}};
}

inline zerocore::Manifest llama3(int layers, std::int64_t width, std::int64_t hidden) {
  std::vector<zerocore::ParamSpec> tensors{{"embed_tokens", {128'256, width}}}, of_layer = attention(width);
  for (const zerocore::ParamSpec& tensor : feed_forward(width, hidden)) of_layer.push_back(tensor);
  for (int layer = 0; layer < layers; ++layer) {
    for (zerocore::ParamSpec tensor : of_layer) {
      tensor.name = "layers." + std::to_string(layer) + "." + tensor.name;
      tensors.push_back(tensor);
    }
  }
  tensors.insert(tensors.end(), {{"norm", {width}}, {"lm_head", {128'256, width}}});
  return manifest_of(tensors);
}

inline zerocore::Manifest llama3_8b() { return llama3(32, 4096, 14'336); }
inline zerocore::Manifest llama3_70b() { return llama3(80, 8192, 28'672); }

/// Mixtral 8x7B. Each run of `ways` ranks divides the eight experts of every layer among them.
inline zerocore::Manifest mixtral_8x7b(int ranks, int ways) {
  constexpr std::int64_t width = 4096, hidden = 14'336, vocabulary = 32'000;
  zerocore::Manifest manifest;
  const auto add_unit = [&](const std::string& name, const std::vector<zerocore::ParamSpec>& tensors,
                            const zerocore::UnitOptions& options = {}) {
    const zerocore::UnitId unit = manifest.add_unit(name, options);
    for (const zerocore::ParamSpec& tensor : tensors) manifest.add(unit, {name + "." + tensor.name, tensor.shape});
  };
  add_unit("embed_tokens", {{"weight", {vocabulary, width}}});
  for (int layer = 0; layer < 32; ++layer) {
    const std::string name = "layers." + std::to_string(layer);
    std::vector<zerocore::ParamSpec> shared = attention(width);
    shared.push_back({"gate", {8, width}});
    add_unit(name, shared);
    for (int expert = 0; expert < 8; ++expert) {
      std::vector<int> owners;
      for (int rank = expert % ways; rank < ranks; rank += ways) owners.push_back(rank);
      add_unit(name + ".experts." + std::to_string(expert), feed_forward(width, hidden), {owners});
    }
  }
  add_unit("lm_head", {{"norm", {width}}, {"weight", {vocabulary, width}}});
  return manifest;
}
