// Untrainable weights that a checkpoint names by checksum and does not hold. See docs/checkpoint-format.md.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>
#include <zerocore/checkpoint/checksum.hpp>
#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/index.hpp>
#include <zerocore/checkpoint/options.hpp>
#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/engine/state/progress.hpp>

namespace zerocore::detail::checkpoint {

/// On all ranks. The checksum of a parameter's weights as they are in this type, whatever their sharding.
inline std::uint64_t weight_checksum(Core& core, ParamId param, DataType type) {
  constexpr std::int64_t block = 64;
  static_assert(element_alignment % block == 0, "Every slice must start at a block.");
  OwnState own(core);
  Converter converter;
  std::uint64_t sum = 0;
  own.read(own.written(param), {}, [&](std::int64_t first, std::span<const float> values) {
    const Bytes bytes = converter.narrow(values, type);
    for (std::int64_t at = 0; at < std::ssize(values); at += block) {
      const std::int64_t count = std::min(block, std::ssize(values) - at);
      sum +=
          checksum(bytes.subspan(to_size(at * bytes_of(type)), to_size(count * bytes_of(type))), to_size(first + at));
    }
  });
  return core.peers().all_reduce<std::uint64_t>({&sum, 1}, std::plus(), {"take the checksums of its weights"}).front();
}

/// On all ranks. For each parameter, its checksums if it is to be named, and otherwise none.
inline std::vector<WeightChecksums> name_base_weights(Core& core, BaseWeights choice) {
  const Manifest& manifest = core.manifest();
  std::vector<WeightChecksums> named(manifest.parameter_count());
  std::int64_t excess = 0;
  for (std::size_t p = 0; p < named.size(); ++p)
    excess += (manifest.spec(ParamId(p)).trainable ? -1 : 1) * manifest.whole_size(ParamId(p));
  if (choice == BaseWeights::saved || (choice == BaseWeights::named_if_large && excess <= 0)) return named;
  for (std::size_t p = 0; p < named.size(); ++p) {
    const ParamSpec& spec = manifest.spec(ParamId(p));
    if (spec.trainable || spec.part.parts > 1 || core.progress().own_weights.contains(p)) continue;
    const DataType own = core.layout().chunk_of(ParamId(p)).type;
    for (const DataType type : {DataType::f32, DataType::bf16, DataType::f16}) {
      if (type == own || own == DataType::f32) named[p][dtype_of(type)] = weight_checksum(core, ParamId(p), type);
    }
  }
  core.require_sound(true);
  return named;
}

/// On all ranks. Throws unless the optimizer has the weights that an index names.
inline void require_base_weights(Core& core, const Index& index, const Path& folder) {
  for (const SavedParameter& saved : index.parameters) {
    const std::optional<ParamId> param = core.manifest().find(saved.name);
    if (saved.checksums.empty() || !param) continue;
    const auto refuse_base = [&](const auto&... cause) {
      refuse(folder, "does not hold the frozen weights of its base model, and ", Quoted{saved.name}, cause...);
    };
    const ParamSpec& spec = core.manifest().spec(*param);
    if (spec.shape != saved.shape || spec.part.parts > 1) refuse_base(" has grown or is cut, so cannot be compared");
    DataType type = core.layout().chunk_of(*param).type;
    if (type == DataType::f32 && !saved.checksums.contains("F32"))
      type = saved.checksums.contains("BF16") ? DataType::bf16 : DataType::f16;
    const auto expected = saved.checksums.find(dtype_of(type));
    if (expected == saved.checksums.end())
      refuse_base(" was in the other 16-bit type, so cannot be compared: load it in its own precision, or in f32");
    if (weight_checksum(core, *param, type) != expected->second)
      refuse_base(" has another checksum here: start from the base model that it was trained on, then load it");
  }
}

}  // namespace zerocore::detail::checkpoint
