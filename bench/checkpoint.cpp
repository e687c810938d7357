// Saving and loading against plain file I/O of the same bytes, with the same syncing. The files go under TMPDIR.
#include <benchmark/benchmark.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <system_error>

#include <zerocore/checkpoint.hpp>

#include "bench/trainee.hpp"

namespace {

namespace fs = std::filesystem;
namespace zc = zerocore;

constexpr bench::Shape shape{.elements = 1 << 22, .units = 16};
constexpr std::int64_t state_bytes = shape.elements * shape.units * 12;  // a master and two moments

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

/// Opens a file or folder for as long as `use` runs.
void with_file(const fs::path& path, int flags, const std::function<void(int)>& use) {
  const int file = checked(::open(path.c_str(), flags, 0666));
  use(file);
  ::close(file);
}

void sync_file(int file) { checked(::fsync(file)); }

/// An optimizer that has taken a step, as many plain bytes, and a folder for the files of both.
struct Subjects {
  bench::Trainee<zc::Policies<>> trainee{shape};
  bench::Array<char> bytes{state_bytes, 1};
  fs::path folder = fs::temp_directory_path() / ("zerocore-bench-" + std::to_string(::getpid()));

  Subjects() {
    trainee.step();  // some disks store zeros faster
    fs::create_directory(folder);
  }
  ~Subjects() { fs::remove_all(folder); }

  /// Passes all the bytes to `read` or `write`.
  template <class Call>
  void transfer(int file, Call call) {
    for (std::span<char> rest = bytes; !rest.empty();) {
      rest = rest.subspan(
          static_cast<std::size_t>(checked(call(file, rest.data(), std::min<std::size_t>(rest.size(), 1 << 20)))));
    }
  }

  void write_plainly() {
    with_file(folder / "partial", O_WRONLY | O_CREAT, [&](int file) {
      transfer(file, ::write);
      sync_file(file);
    });
    fs::rename(folder / "partial", folder / "plain");
    with_file(folder, O_RDONLY, sync_file);
  }

  /// A load verifies before it changes anything, so this reads twice too.
  void read_plainly() {
    for (int pass = 0; pass < 2; ++pass)
      with_file(folder / "plain", O_RDONLY, [&](int file) { transfer(file, ::read); });
  }

  void save() { zc::save(trainee.optimizer(), folder / "checkpoint"); }
  void load() { zc::load(trainee.optimizer(), folder / "checkpoint"); }

  void remove_files() const {
    fs::remove_all(folder / "checkpoint");
    fs::remove(folder / "plain");
    with_file(folder, O_RDONLY, sync_file);
  }

  void drop_from_cache() const {
    for (const fs::path& path : fs::recursive_directory_iterator(folder)) {
      with_file(path, O_RDONLY, [](int file) { ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED); });
    }
  }
};

void against_plain_files(benchmark::State& state, const std::function<void()>& prepare,
                         const std::function<void()>& ours, const std::function<void()>& plain) {
  const auto timed = [&](const std::function<void()>& work) {
    prepare();
    return bench::seconds_of(work);
  };
  bench::compare(
      state, "share_of_plain", [&] { return timed(ours); }, [&] { return timed(plain); });
  state.SetBytesProcessed(state.iterations() * state_bytes);
}

void save(benchmark::State& state) {
  Subjects s;
  against_plain_files(
      state, [&] { s.remove_files(); }, [&] { s.save(); }, [&] { s.write_plainly(); });
}

void load(benchmark::State& state, bool cached) {
  Subjects s;
  s.write_plainly();
  s.save();
  against_plain_files(
      state, [&] { cached ? void() : s.drop_from_cache(); }, [&] { s.load(); }, [&] { s.read_plainly(); });
}

void in_few_rounds(benchmark::internal::Benchmark* benchmark) {
  benchmark->UseManualTime()->Iterations(5)->Unit(benchmark::kMillisecond);
}

BENCHMARK(save)->Apply(in_few_rounds);
BENCHMARK_CAPTURE(load, from_disk, false)->Apply(in_few_rounds);
BENCHMARK_CAPTURE(load, from_cache, true)->Apply(in_few_rounds);

}  // namespace
