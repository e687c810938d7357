#include <atomic>

#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

/// Counts the bytes that are read, and fails one read.
struct ReadingDisk : ck::Disk {
  int failing_read = -1;
  int reads = 0;
  std::int64_t bytes = 0;

  ssize_t read(int file, std::span<std::byte> to, off_t at) override {
    bytes += std::ssize(to);
    errno = EIO;
    return reads++ == failing_read ? -1 : Disk::read(file, to, at);
  }
};

TEST_CASE("a damaged checkpoint fails on every rank, names the file and changes nothing") {
  const Scratch sound;
  saved_state({2}, 2, sound.path());
  const std::string index = ck::index_name;
  const std::string last = state_file(sound.path(), 1).filename();
  const auto edit = [](const std::function<void(std::string&)>& change) {
    return [change](const fs::path& path) {
      std::string contents = read_file(path);
      change(contents);
      write_file(path, contents);
    };
  };
  const auto replace = [&](std::string from, std::string to) {
    return edit(
        [from = std::move(from), to = std::move(to)](std::string& s) { s.replace(s.find(from), from.size(), to); });
  };
  const auto erase = [](const fs::path& path) { fs::remove(path); };
  const struct {
    std::string file;
    std::function<void(const fs::path&)> damage;
    std::string cause;
  } cases[] = {
      {last, erase, "No such file"},
      {last, edit([](std::string& s) { s.pop_back(); }), "truncated"},
      {last, edit([](std::string& s) { s.clear(); }), "truncated"},
      {last, edit([](std::string& s) { s += '\0'; }), "damaged"},
      {last, edit([](std::string& s) { s[s.size() / 4] ^= 4; }), "/embed' is wrong"},
      {index, erase, "No such file"},
      {index, edit([](std::string& s) { s.pop_back(); }), "JSON is invalid"},
      {index, replace("\"steps\":2", "\"steps\":3"), "checksum"},
      {index, replace("\"version\":3", "\"version\":7"), "checksum"},
      {index, edit([](std::string& s) { s = R"({"weight_map":{}})"; }), "format"},
  };
  for (const auto& each : cases) {
    const Scratch scratch;
    fs::copy(sound.path(), scratch.path());
    each.damage(scratch / each.file);
    run({3}, blank(), [&](const Trainer& t) {
      const Snapshot before = t.snapshot();
      check_mentions(error_of([&] { zc::load(t.optimizer, scratch.path()); }), {each.file, each.cause});
      CHECK(differences(t.snapshot(), before) == "");
    });
  }
}

TEST_CASE("a read that fails changes nothing, or else leaves every rank refusing all but a load") {
  const Scratch scratch;
  const Snapshot saved = saved_state({2}, 2, scratch / "good");
  run({}, {{{"embed", {37, 21}}}}, [&](const Trainer& t) { t.save(scratch / "partial"); });
  std::atomic<int> torn = 0;
  run({2, {.stage = 3}}, blank(), [&](const Trainer& t) {
    for (int read = 0;; ++read) {
      t.step_with(1);
      const Snapshot before = t.snapshot();
      ReadingDisk disk;
      disk.failing_read = t.rank() == 1 ? read : -1;
      const std::string error =
          error_of([&] { ck::load(zc::detail::core_of(t.optimizer), disk, scratch / "good", {}); });
      if (error == no_error) break;
      check_mentions(error, {"good", "Input/output error"});
      if (error.find("partly replaced") == std::string::npos) {
        CHECK(differences(t.snapshot(), before) == "");
        continue;
      }
      ++torn;
      const std::function<void()> calls[] = {[&] { t.rig.step(); },
                                             [&] { static_cast<void>(t.rig.gather(0)); },
                                             [&] { static_cast<void>(t.rig.begin_pass()); },
                                             [&] { static_cast<void>(t.read("embed")); },
                                             [&] { t.rig.write(t.id("scalar"), Values{1}); },
                                             [&] { t.save(scratch / "good"); },
                                             [&] { zc::export_weights(t.optimizer, scratch / "weights"); }};
      for (const auto& call : calls) check_mentions(error_of(call), {"load a checkpoint"});
      check_mentions(error_of([&] { zc::load(t.optimizer, scratch / "partial", {.allow_missing = true}); }),
                     {"cannot repair"});
      zc::load(t.optimizer, scratch / "good");
      CHECK(differences(t.snapshot(), saved) == "");
    }
  });
  CHECK(torn > 0);
}

TEST_CASE("each rank writes and reads little more than its share") {
  constexpr std::int64_t elements = 1 << 20;
  const Description model{{{"w", {elements}}}};
  for (const Cluster& saving : {Cluster{1}, Cluster{4, {.stage = 0}}, Cluster{4, {3, 2}}}) {
    const Scratch scratch;
    run(saving, model, [&](const Trainer& t) { t.save(scratch.path()); });
    for (int rank = 0; rank < saving.ranks; ++rank) {
      CHECK(fs::file_size(state_file(scratch.path(), rank)) < 12 * elements / saving.ranks + 4096);
    }
    run({3}, model, [&](const Trainer& t) {
      ReadingDisk disk;
      ck::load(zc::detail::core_of(t.optimizer), disk, scratch.path(), {});
      CHECK(disk.bytes < 2 * (12 * elements / 3) * 11 / 10);  // once to verify, and once to load
    });
  }
}

}  // namespace
}  // namespace checkpoint_test
