#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include <zerocore/errors.hpp>

namespace zerocore::detail::checkpoint {

using Path = std::filesystem::path;
using Bytes = std::span<const std::byte>;

inline Bytes text_bytes(std::string_view string) { return std::as_bytes(std::span(string)); }

/// The system refused a call. Unlike the other CheckpointErrors, this says nothing about what the file holds.
class IoError : public CheckpointError {
 public:
  IoError(std::string_view action, const Path& path, int code)
      : CheckpointError(text("cannot ", action, " ", path, ": ", std::generic_category().message(code))), code_(code) {}

  [[nodiscard]] bool is_absence() const { return code_ == ENOENT || code_ == ENOTDIR; }
  /// The process or the machine has run out of something, so any other file would fail too.
  [[nodiscard]] bool is_exhaustion() const { return code_ == EMFILE || code_ == ENFILE || code_ == ENOMEM; }

 private:
  int code_;
};

template <class... Reason>
[[noreturn]] void refuse(const Path& path, const Reason&... reason) {
  fail<CheckpointError>(path, " ", reason...);
}

/// The system calls that decide what survives a crash, with POSIX's results. Tests override them to inject faults.
class Disk {
 public:
  virtual ~Disk() = default;

  // Without O_NONBLOCK, a pipe in a file's place would block for ever.
  virtual int open(const Path& path, int flags) { return ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666); }
  virtual ssize_t read(int file, std::span<std::byte> to, off_t at) { return ::pread(file, to.data(), to.size(), at); }
  virtual ssize_t write(int file, Bytes from, off_t at) { return ::pwrite(file, from.data(), from.size(), at); }
  virtual int sync(int file) { return ::fsync(file); }
  virtual int rename(const Path& from, const Path& to) { return std::rename(from.c_str(), to.c_str()); }
  virtual int remove(const Path& path) { return std::remove(path.c_str()); }
  virtual int make_folder(const Path& path) { return ::mkdir(path.c_str(), 0777); }
};

inline Disk& real_disk() {
  static Disk disk;
  return disk;
}

/// Tells a file from another that has since taken its name.
using FileIdentity = std::tuple<std::uint64_t, std::int64_t, std::int64_t, std::int64_t>;

inline FileIdentity identity_of(const struct stat& status) {
  return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

/// Nothing if there is no such file.
inline std::optional<FileIdentity> identity_of(const Path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? std::optional(identity_of(status)) : std::nullopt;
}

/// An open file or folder. A call does all that it is asked, or throws an error that names the path.
class File {
 public:
  File(Disk& disk, Path path, int flags) : disk_(disk), path_(std::move(path)) {
    descriptor_ = retry("open", [&] { return disk.open(path_, flags); });
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { ::close(descriptor_); }

  [[nodiscard]] const Path& path() const { return path_; }

  [[nodiscard]] std::int64_t size() const {
    const struct stat status = examine();
    if (!S_ISREG(status.st_mode)) refuse(path_, "is not a regular file");
    return status.st_size;
  }

  [[nodiscard]] FileIdentity identity() const { return identity_of(examine()); }

  void read(std::int64_t at, std::span<std::byte> to) const {
    while (!to.empty()) {
      const ssize_t done = retry("read", [&] { return disk_.read(descriptor_, to, at); });
      if (done == 0) refuse(path_, "is truncated: it has no byte ", at);
      at += done;
      to = to.subspan(static_cast<std::size_t>(done));
    }
  }

  [[nodiscard]] std::string read_text(std::int64_t at, std::int64_t bytes) const {
    std::string result(static_cast<std::size_t>(bytes), '\0');
    read(at, std::as_writable_bytes(std::span(result)));
    return result;
  }

  void write(std::int64_t at, Bytes from) {
    while (!from.empty()) {
      const ssize_t done = retry("write", [&] { return disk_.write(descriptor_, from, at); });
      if (done == 0) throw IoError("write", path_, ENOSPC);
      at += done;
      from = from.subspan(static_cast<std::size_t>(done));
    }
  }

  /// EINVAL is how a file system says that it has no such operation, as some do for folders.
  void sync() {
    retry("sync", [&] { return disk_.sync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
  }

  /// False only if someone else holds the lock: cluster file systems are often mounted without locks.
  [[nodiscard]] bool try_lock() const { return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }
  void unlock() const { ::flock(descriptor_, LOCK_UN); }

 private:
  [[nodiscard]] struct stat examine() const {
    struct stat status {};
    retry("examine", [&] { return ::fstat(descriptor_, &status); });
    return status;
  }

  template <class Call>
  auto retry(std::string_view action, Call call) const -> decltype(call()) {
    while (true) {
      const auto result = call();
      if (result >= 0) return result;
      if (errno != EINTR) throw IoError(action, path_, errno);
    }
  }

  Disk& disk_;
  Path path_;
  int descriptor_ = -1;
};

/// Numbered files to read from. A few ranks may read the files of thousands, which is more than a process may open.
class OpenFiles {
 public:
  explicit OpenFiles(Disk& disk) : disk_(disk) {}

  /// Valid until the next call. `path()` is asked only if the file has to be opened.
  template <class MakePath>
  const File& get(std::int64_t number, MakePath path) {
    if (const auto found = open_.find(number); found != open_.end()) return found->second;
    if (open_.size() == capacity) open_.clear();
    try {
      return open_.try_emplace(number, disk_, path(), O_RDONLY).first->second;
    } catch (const IoError& error) {
      if (!error.is_exhaustion() || open_.empty()) throw;
    }
    open_.clear();
    return get(number, path);
  }

 private:
  static constexpr std::size_t capacity = 64;

  Disk& disk_;
  std::map<std::int64_t, File> open_;
};

inline Path folder_of(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

/// Empty if there is no such folder.
inline std::vector<Path> list_folder(const Path& folder) {
  std::vector<Path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) throw IoError("list", folder, error.value());
  return paths;
}

/// Makes the folder's creations, renames and removals so far survive a power cut.
inline void sync_folder(Disk& disk, const Path& folder) { File(disk, folder, O_RDONLY | O_DIRECTORY).sync(); }

/// Creates the folder and the missing ones above it, durably.
inline void make_folders(Disk& disk, const Path& folder) {
  std::error_code unreadable;
  if (std::filesystem::is_directory(folder, unreadable)) return;
  const Path parent = folder_of(folder);
  if (parent != folder) make_folders(disk, parent);
  if (disk.make_folder(folder) != 0 && errno != EEXIST) throw IoError("create the folder", folder, errno);
  sync_folder(disk, parent);
}

inline void remove_if_present(Disk& disk, const Path& path) {
  if (disk.remove(path) != 0 && errno != ENOENT) throw IoError("remove", path, errno);
}

inline void rename_file(Disk& disk, const Path& from, const Path& to) {
  if (disk.rename(from, to) != 0) throw IoError("rename a new file to", to, errno);
}

/// A file that is written under a temporary name, so that its real name shows all of it or none. It is removed unless
/// published.
class NewFile {
 public:
  NewFile(Disk& disk, Path temporary) : disk_(disk), file_(disk, std::move(temporary), O_WRONLY | O_CREAT | O_TRUNC) {}
  ~NewFile() {
    if (!published_) disk_.remove(file_.path());
  }

  [[nodiscard]] File& file() { return file_; }

  /// `path` is in the same folder. Once this returns, the file survives a power cut.
  void publish(const Path& path) {
    file_.sync();
    rename_file(disk_, file_.path(), path);
    published_ = true;
    sync_folder(disk_, folder_of(path));
  }

 private:
  Disk& disk_;
  File file_;
  bool published_ = false;
};

}  // namespace zerocore::detail::checkpoint
