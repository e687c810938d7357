#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/checksum.hpp>
#include <zerocore/checkpoint/file.hpp>
#include <zerocore/checkpoint/safetensors.hpp>

// One rank's file in a checkpoint: a safetensors file whose last tensor holds a checksum for each block of the others.
// Blocks let a rank verify its own elements of a tensor without reading the rest.

namespace zerocore::detail::checkpoint {

inline constexpr std::int64_t block_bytes = 65536;
inline constexpr const char* checksums_tensor = "checksums";
inline constexpr const char* user_data_tensor = "user_data";
inline constexpr const char* policies_tensor = "policies";
inline constexpr const char* buffer_prefix = "buffer/";
inline constexpr const char* row_moment_prefix = "row_moment/";

inline std::int64_t block_count(const Tensor& tensor) { return (tensor.bytes() + block_bytes - 1) / block_bytes; }

/// Which save and which rank a state file belongs to. The file's name and its metadata both say so.
struct StateFileId {
  std::int64_t stamp = 0;
  std::int64_t rank = 0;

  [[nodiscard]] std::string name() const {
    return "state-" + std::to_string(stamp) + "-" + std::to_string(rank) + ".safetensors";
  }
  [[nodiscard]] std::string unpublished_name() const { return name() + ".partial"; }
  [[nodiscard]] Metadata metadata() const { return {{"rank", std::to_string(rank)}, {"stamp", std::to_string(stamp)}}; }
};

/// The last entry of the checksums, which vouches for the header and for the entries before it.
inline std::uint64_t seal(std::string_view encoded_header, std::span<const std::uint64_t> blocks) {
  return checksum(std::as_bytes(blocks), checksum(text_bytes(encoded_header)));
}

/// Writes a state file from the bytes of its tensors, which arrive in order and in portions of any size.
class StateWriter {
 public:
  /// `header` has every tensor but the checksums.
  StateWriter(Disk& disk, const Path& folder, StateFileId id, Header header)
      : path_(folder / id.name()),
        header_(with_checksums(std::move(header))),
        encoded_(header_.encode(path_)),
        file_(disk, folder / id.unpublished_name()) {
    put(text_bytes(encoded_));
  }

  [[nodiscard]] std::int64_t file_bytes() const { return std::ssize(encoded_) + header_.data_bytes(); }

  void append(Bytes bytes) {
    put(bytes);
    while (!bytes.empty()) {
      while (header_.tensors()[tensor_].end == hashed_) ++tensor_;
      const auto whole = static_cast<std::size_t>(std::min(block_bytes, header_.tensors()[tensor_].end - hashed_));
      Bytes block = bytes.first(std::min(whole - unfinished_block_.size(), bytes.size()));
      bytes = bytes.subspan(block.size());
      if (block.size() < whole) {
        unfinished_block_.insert(unfinished_block_.end(), block.begin(), block.end());
        if (unfinished_block_.size() < whole) return;
        block = unfinished_block_;
      }
      checksums_.push_back(checksum(block));
      hashed_ += std::ssize(block);
      unfinished_block_.clear();
    }
  }

  /// Gives the file its name, durably.
  void finish() {
    if (hashed_ != header_.tensors().back().begin) refuse(path_, "was not given the data that its header describes");
    checksums_.push_back(seal(encoded_, checksums_));
    put(std::as_bytes(std::span(checksums_)));
    flush();
    file_.publish(path_);
  }

 private:
  static Header with_checksums(Header header) {
    std::int64_t blocks = 0;
    for (const Tensor& tensor : header.tensors()) blocks += block_count(tensor);
    header.add(checksums_tensor, "U64", {blocks + 1});
    return header;
  }

  /// Collects small portions, which would otherwise cost a system call each.
  void put(Bytes bytes) {
    if (std::ssize(unwritten_) + std::ssize(bytes) > block_bytes) flush();
    if (std::ssize(bytes) >= block_bytes) return write(bytes);
    unwritten_.insert(unwritten_.end(), bytes.begin(), bytes.end());
  }

  void flush() {
    write(unwritten_);
    unwritten_.clear();
  }

  void write(Bytes bytes) {
    file_.file().write(written_, bytes);
    written_ += std::ssize(bytes);
  }

  Path path_;
  Header header_;
  std::string encoded_;
  NewFile file_;
  std::vector<std::byte> unwritten_;
  std::int64_t written_ = 0;
  std::vector<std::uint64_t> checksums_;
  std::vector<std::byte> unfinished_block_;
  std::size_t tensor_ = 0;
  std::int64_t hashed_ = 0;
};

/// Reads the state files of one save, opening each when it is first needed. It returns no byte unverified.
class StateReader {
 public:
  StateReader(Disk& disk, Path folder, std::int64_t stamp) : files_(disk), folder_(std::move(folder)), stamp_(stamp) {}

  const Path& path(std::int64_t rank) { return contents(rank).path; }

  /// All but the checksums.
  std::span<const Tensor> tensors(std::int64_t rank) {
    const std::span all(contents(rank).header.tensors());
    return all.first(all.size() - 1);
  }

  const Tensor* find(std::int64_t rank, const std::string& name) { return contents(rank).header.find(name); }

  const Tensor& tensor(std::int64_t rank, const std::string& name) {
    const Tensor* found = find(rank, name);
    if (found == nullptr) refuse(path(rank), "lacks the tensor ", in_quotes(name));
    return *found;
  }

  /// Reads from byte `at` of a tensor that `tensor(rank, ...)` returned.
  void read(std::int64_t rank, const Tensor& tensor, std::int64_t at, std::span<std::byte> to) {
    while (!to.empty()) {
      const std::int64_t skip = at % block_bytes;
      const std::int64_t end = at + std::ssize(to);
      const std::int64_t whole_blocks = (end == tensor.bytes() ? end : end - end % block_bytes) - at;
      std::int64_t done = 0;
      if (skip == 0 && whole_blocks > 0) {
        done = whole_blocks;
        read_blocks(rank, tensor, at, to.first(static_cast<std::size_t>(done)));
      } else {
        done = std::min(block_bytes - skip, std::ssize(to));
        std::copy_n(kept_block(rank, tensor, at - skip).begin() + skip, done, to.begin());
      }
      at += done;
      to = to.subspan(static_cast<std::size_t>(done));
    }
  }

 private:
  struct Contents {
    Path path;
    Header header;
    std::int64_t data_start = 0;
    std::vector<std::uint64_t> checksums;
    std::vector<std::int64_t> first_blocks;  ///< of each tensor, in `checksums`
  };

  const File& file(std::int64_t rank) {
    return files_.get(rank, [&] { return folder_ / StateFileId{stamp_, rank}.name(); });
  }

  const Contents& contents(std::int64_t rank) {
    auto found = contents_.find(rank);
    if (found == contents_.end()) found = contents_.emplace(rank, read_contents(file(rank), {stamp_, rank})).first;
    return found->second;
  }

  static Contents read_contents(const File& file, StateFileId id) {
    const std::string encoded = Header::read_encoded(file);
    Contents result{file.path(), Header::decode(file, encoded), std::ssize(encoded), {}, {}};
    const std::vector<Tensor>& tensors = result.header.tensors();
    std::int64_t blocks = 0;
    for (std::size_t i = 0; i + 1 < tensors.size(); ++i) {
      result.first_blocks.push_back(blocks);
      blocks += block_count(tensors[i]);
    }
    if (tensors.empty() || tensors.back().name != checksums_tensor || tensors.back().bytes() != 8 * (blocks + 1)) {
      refuse(file.path(), "is damaged: it does not end with a checksum for each block");
    }

    result.checksums.resize(static_cast<std::size_t>(blocks + 1));
    file.read(result.data_start + tensors.back().begin, std::as_writable_bytes(std::span(result.checksums)));
    const std::uint64_t stored_seal = result.checksums.back();
    result.checksums.pop_back();
    if (stored_seal != seal(encoded, result.checksums))
      refuse(file.path(), "is damaged: its header's checksum is wrong");
    if (!std::ranges::includes(result.header.metadata(), id.metadata())) {
      refuse(file.path(), "belongs to another checkpoint or rank");
    }
    return result;
  }

  void read_blocks(std::int64_t rank, const Tensor& tensor, std::int64_t at, std::span<std::byte> to) {
    const Contents& source = contents(rank);
    file(rank).read(source.data_start + tensor.begin + at, to);
    const auto position = static_cast<std::size_t>(&tensor - source.header.tensors().data());
    auto expected = source.checksums.begin() + source.first_blocks[position] + at / block_bytes;
    for (Bytes rest = to; !rest.empty(); ++expected) {
      const Bytes block = rest.first(std::min(rest.size(), std::size_t{block_bytes}));
      if (checksum(block) != *expected)
        refuse(path(rank), "is damaged: a checksum of ", in_quotes(tensor.name), " is wrong");
      rest = rest.subspan(block.size());
    }
  }

  /// The block in which one read ends is usually the one in which the next begins.
  const std::vector<std::byte>& kept_block(std::int64_t rank, const Tensor& tensor, std::int64_t at) {
    if (kept_place_ != std::pair(&tensor, at)) {
      kept_place_ = {};
      kept_.resize(static_cast<std::size_t>(std::min(block_bytes, tensor.bytes() - at)));
      read_blocks(rank, tensor, at, kept_);
      kept_place_ = {&tensor, at};
    }
    return kept_;
  }

  OpenFiles files_;
  Path folder_;
  std::int64_t stamp_;
  std::map<std::int64_t, Contents> contents_;
  std::vector<std::byte> kept_;
  std::pair<const Tensor*, std::int64_t> kept_place_;
};

}  // namespace zerocore::detail::checkpoint
