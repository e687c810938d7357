#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include <zerocore/errors.hpp>
#include <zerocore/placement/state_file.hpp>

namespace zerocore::detail {

/// A file that is removed from its folder as soon as it is open. No other job can meet it, and the system takes its
/// room back however the process ends.
class UnnamedFile final : public StateFile {
 public:
  /// Reserves all its room at once.
  UnnamedFile(std::filesystem::path folder, std::int64_t bytes) : folder_(std::move(folder)) {
    std::error_code error;
    std::filesystem::create_directories(folder_, error);
    const std::uintmax_t room = error ? 0 : std::filesystem::space(folder_, error).available;
    if (error) fail("create", error.value());
    if (std::cmp_greater(bytes, room)) {
      throw DiskError(text("the optimizer's state needs ", ByteCount{bytes}, " in ", folder_,
                           ", but that disk has only ", ByteCount{static_cast<std::int64_t>(room)},
                           " free: make room, or choose another folder"));
    }
    std::string name = (folder_ / "zerocore-XXXXXX").string();
    file_.number = ::mkostemp(name.data(), O_CLOEXEC);
    if (file_.number < 0 || ::unlink(name.c_str()) != 0) fail("create", errno);
    if (const int code = ::posix_fallocate(file_.number, 0, bytes))
      fail(text("reserve ", ByteCount{bytes}, " for"), code);
    direct_ = ::fcntl(file_.number, F_SETFL, O_DIRECT) == 0;
  }

  void read(std::int64_t at, std::span<std::byte> to) override { transfer("read", ::pread, at, to); }

  /// A write into the page cache can fail later, which only a sync reports.
  void write(std::int64_t at, std::span<const std::byte> from) override {
    transfer("write", ::pwrite, at, from);
    if (!direct_ && ::fdatasync(file_.number) != 0) fail("write", errno);
  }

 private:
  struct Descriptor {
    int number = -1;

    Descriptor() = default;
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() {
      if (number >= 0) ::close(number);
    }
  };

  [[noreturn]] void fail(const std::string& action, int code) const {
    throw DiskError(text("cannot ", action, " the optimizer's file in ", folder_, ": ",
                         code == 0 ? "it has been truncated" : std::generic_category().message(code)));
  }

  template <class Call, class Byte>
  void transfer(const char* action, const Call& call, std::int64_t at, std::span<Byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t done = call(file_.number, bytes.data(), bytes.size(), at);
      if (done < 0 && errno == EINTR) continue;
      if (done <= 0) fail(action, done < 0 ? errno : 0);
      at += done;
      bytes = bytes.subspan(static_cast<std::size_t>(done));
    }
  }

  std::filesystem::path folder_;
  Descriptor file_;
  bool direct_ = false;  ///< It bypasses the page cache, which some file systems refuse.
};

}  // namespace zerocore::detail
