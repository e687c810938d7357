#pragma once

#include <cstdint>
#include <filesystem>
#include <istream>
#include <memory>
#include <string>

#include "gpt/model.hpp"

namespace gpt {

/// The training text: any bytes. A file is read a sequence at a time, so its size costs no memory.
class Corpus {
 public:
  /// The bytes in a sequence, which is all that the model ever sees at once.
  static constexpr int context = 64;

  /// Throws a one-line error if the file can't be read or is too short for one sequence.
  static Corpus from_file(const std::filesystem::path& path);

  /// The sources and docs of the project whose top folder is `root`.
  static Corpus from_project(const std::filesystem::path& root);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Sequences from random places, which depend on nothing but the arguments: a run can resume at any step.
  [[nodiscard]] Batch batch(std::int64_t pass, std::uint64_t stream, std::int64_t sequences) const;

  /// The loss, in nats per byte, of the best model that sees only the previous byte. It reads at most the first 8 MB.
  [[nodiscard]] double bigram_entropy() const;

  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;

 private:
  Corpus(std::string name, std::unique_ptr<std::istream> bytes, std::int64_t size);

  std::string name_;
  std::unique_ptr<std::istream> bytes_;
  std::int64_t size_;
};

}  // namespace gpt
