// What prepare.py leaves in a folder for the training program.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

namespace gpt2 {

/// The names are those of Hugging Face's config.json.
struct Config {
  std::int64_t vocab_size, n_positions, n_embd, n_inner, n_head, n_layer;
  double layer_norm_epsilon;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Config, vocab_size, n_positions, n_embd, n_inner, n_head, n_layer,
                                   layer_norm_epsilon)

struct Task {
  Config config;
  std::string weights;  ///< The folder of the pretrained model.
  std::string output;   ///< The file to write.
  std::string tokens;   ///< A file of `sequences` rows, each of `length + 1` 32-bit tokens.
  bool bare_names;      ///< Whether the pretrained weights' names lack "transformer.", as the original's do.
  std::int64_t sequences, length, batch, lora;
  double rate;
  bool on_gpu;
  std::string placement;  ///< On a GPU: "cuda", "cpu" or "auto".
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Task, config, weights, output, tokens, bare_names, sequences, length, batch, lora,
                                   rate, on_gpu, placement)

inline Task read_task(const std::filesystem::path& folder) {
  return nlohmann::json::parse(std::ifstream(folder / "task.json")).get<Task>();
}

}  // namespace gpt2
