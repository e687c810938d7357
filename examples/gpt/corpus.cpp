#include "gpt/corpus.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <numeric>
#include <random>
#include <set>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

namespace gpt {

namespace fs = std::filesystem;

Corpus::Corpus(std::string name, std::unique_ptr<std::istream> bytes, std::int64_t size)
    : name_(std::move(name)), bytes_(std::move(bytes)), size_(size) {
  if (size_ <= context) {
    throw std::invalid_argument(name_ + " is too short: it has " + std::to_string(size_) +
                                " bytes, and training needs at least " + std::to_string(context + 1));
  }
}

Corpus Corpus::from_file(const fs::path& path) {
  const std::string name = "'" + path.string() + "'";
  std::error_code error;
  const bool regular = fs::is_regular_file(path, error);
  if (error) throw std::system_error(error, "cannot read " + name);
  if (!regular) throw std::invalid_argument("cannot read " + name + ": it is a folder, pipe or device, not a file");
  auto file = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!*file) throw std::system_error(errno, std::generic_category(), "cannot read " + name);
  return {name, std::move(file), static_cast<std::int64_t>(fs::file_size(path))};
}

Corpus Corpus::from_project(const fs::path& root) {
  std::set<fs::path> files;  // sorted, so that every rank has the same text
  for (const char* folder : {"docs", "examples", "include"}) {
    for (const fs::path& file : fs::recursive_directory_iterator(root / folder)) {
      const fs::path extension = file.extension();
      if (extension == ".md" || extension == ".hpp" || extension == ".cpp") files.insert(file);
    }
  }
  std::string text;
  for (const fs::path& file : files) text += (std::ostringstream() << std::ifstream(file).rdbuf()).str();
  return {"zerocore's sources and docs", std::make_unique<std::istringstream>(text), std::ssize(text)};
}

Batch Corpus::batch(std::int64_t pass, std::uint64_t stream, std::int64_t sequences) const {
  std::seed_seq seed{pass, static_cast<std::int64_t>(stream)};
  std::mt19937_64 random(seed);
  std::uniform_int_distribution<std::int64_t> start(0, size_ - context - 1);
  Batch batch{.length = context};
  for (std::int64_t i = 0; i < sequences; ++i) {
    const std::string bytes = read(start(random), context + 1);
    batch.inputs.insert(batch.inputs.end(), bytes.begin(), bytes.end() - 1);
    batch.targets.insert(batch.targets.end(), bytes.begin() + 1, bytes.end());
  }
  return batch;
}

double Corpus::bigram_entropy() const {
  const std::string text = read(0, std::min<std::int64_t>(size_, 8'000'000));
  std::vector<std::array<double, vocabulary>> successors(vocabulary);
  for (std::size_t i = 1; i < text.size(); ++i) {
    ++successors[static_cast<std::uint8_t>(text[i - 1])][static_cast<std::uint8_t>(text[i])];
  }
  double nats = 0;
  for (const auto& counts : successors) {
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
    for (const double count : counts) nats += count > 0 ? count * std::log(total / count) : 0;
  }
  return nats / static_cast<double>(text.size() - 1);
}

std::string Corpus::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(static_cast<std::size_t>(count), '\0');
  if (!bytes_->seekg(offset).read(bytes.data(), count)) {
    throw std::runtime_error("cannot read " + name_ + " any more; did it shrink during the run?");
  }
  return bytes;
}

}  // namespace gpt
