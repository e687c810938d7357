// No run restarts from nothing, no reader gets a mixture, and no checkpoint replaces a better one unasked.
#include <sched.h>

#include <array>
#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>

#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

using zc::CheckpointState;

Description filled_with(float value) {
  return {
      {{.name = "a", .shape = {3000}, .initial = value}, {.name = "b", .shape = {3000}, .unit = 1, .initial = value}}};
}

void at_every_stage(const std::function<void(const Cluster&, const Scratch&)>& body) {
  for (int stage = 0; stage <= 3; ++stage) body({2, {.stage = stage}}, Scratch());
}

void save_filled(const Cluster& cluster, float value, const fs::path& folder) {
  run(cluster, filled_with(value), [&](const Trainer& t) { t.save(folder); });
}

/// The one value that all weights at a path have.
float imported_value(const fs::path& path) {
  Values all;
  run({}, filled_with(-1), [&](const Trainer& t) {
    zc::import_weights(t.optimizer, path);
    all = t.read("a");
    std::ranges::copy(t.read("b"), std::back_inserter(all));
  });
  CHECK(std::ranges::count(all, all.front()) == 6000);
  return all.front();
}

/// What a call writes to standard error.
std::string warnings_of(const std::function<void()>& call) {
  const Scratch scratch;
  const int usual = ::dup(STDERR_FILENO);
  const int file = ::open((scratch / "log").c_str(), O_WRONLY | O_CREAT, 0600);
  ::dup2(file, STDERR_FILENO);
  call();
  ::dup2(usual, STDERR_FILENO);
  for (const int descriptor : {usual, file}) ::close(descriptor);
  return read_file(scratch / "log");
}

TEST_CASE("a folder whose only checkpoint is bad is an error, and one whose only save never ended is empty") {
  const std::vector<std::function<void(const fs::path&)>> harms{
      [](const fs::path& folder) { fs::resize_file(state_file(folder, 1), fs::file_size(state_file(folder, 1)) - 1); },
      [](const fs::path& folder) { fs::remove(state_file(folder, 0)); },
      [](const fs::path& folder) { write_file(folder / ck::index_name, ""); },
      [](const fs::path& folder) { fs::remove(folder / ck::index_name); },
      [](const fs::path& folder) {
        fs::remove(folder / ck::index_name);
        fs::create_symlink(ck::index_name, folder / ck::index_name);  // which not even root can read
      }};
  for (const auto& harm : harms) {
    const Scratch root;
    save_filled({2}, 1, root / "only");
    harm(root / "only");
    check_mentions(error_of([&] { return zc::newest_checkpoint(root.path()); }), {"only"});
    run({2}, filled_with(0), [&](const Trainer& t) {
      check_mentions(error_of([&] { zc::load_newest(t.optimizer, root.path()); }),
                     {"no checkpoint that can be loaded", "only"});
    });
    fs::remove_all(root / "only");
    save_filled({2}, 1, root / "only");
    unfinish(root / "only");
    check_mentions(warnings_of([&] { CHECK_FALSE(zc::newest_checkpoint(root.path())); }), {"has not finished", "only"});
    run({2}, filled_with(0), [&](const Trainer& t) { CHECK_FALSE(zc::load_newest(t.optimizer, root.path())); });
  }
}

TEST_CASE("checkpoints are listed with their states, and a run resumes from the newest that verifies") {
  at_every_stage([](const Cluster& cluster, const Scratch& root) {
    run(cluster, filled_with(0), [&](const Trainer& t) {
      float value = 0;
      for (const char* name : {"old", "good", "flipped", "cut", "unfinished"}) {
        t.rig.write(1, Values(3000, ++value));
        t.save(root / name);
      }
    });
    flip_a_bit(state_file(root / "flipped", 1));
    fs::resize_file(state_file(root / "cut", 0), 9);
    unfinish(root / "unfinished");
    fs::create_directory(root / "logs");
    const auto listed = [&](bool verify) {
      std::string all;
      for (const auto& info : zc::list_checkpoints(root.path(), {.verify = verify})) {
        all += info.folder.filename().string() + ":" + to_string(info.state) + " ";
      }
      return all;
    };
    CHECK(listed(false) == "unfinished:unfinished cut:damaged flipped:complete good:complete old:complete ");
    CHECK(listed(true) == "unfinished:unfinished cut:damaged flipped:damaged good:complete old:complete ");
    check_mentions(warnings_of([&] { CHECK(zc::newest_checkpoint(root.path()) == root / "flipped"); }),
                   {"cut", "truncated"});

    run({3}, filled_with(0), [&](const Trainer& t) {
      const zc::NewestLoad newest = zc::load_newest(t.optimizer, root.path()).value();
      CHECK(newest.folder == root / "good");
      CHECK(t.read("b") == Values(3000, 2));
      REQUIRE(newest.skipped.size() == 2);
      check_mentions(newest.skipped[1].problem, {"flipped", "checksum"});
      zc::keep_last_checkpoints(t.optimizer, root.path(), 1);
      CHECK_FALSE(fs::exists(root / "old"));
      CHECK(fs::exists(root / "good"));
    });
    fs::remove_all(root / "flipped");
    run({}, {{{"other", {3}}}}, [&](const Trainer& t) {
      check_mentions(error_of([&] { zc::load_newest(t.optimizer, root.path()); }), {"good", "does not fit"});
    });
  });
}

TEST_CASE("an export replaces what its folder held, in either form") {
  at_every_stage([](const Cluster& cluster, const Scratch& folder) {
    const auto export_filled = [&](float value, std::optional<std::int64_t> max_file_bytes) {
      run(cluster, filled_with(value), [&](const Trainer& t) {
        zc::export_weights(t.optimizer, folder.path(), {.max_file_bytes = max_file_bytes});
      });
      CHECK(imported_value(folder.path()) == value);
      return names_in(folder.path());
    };
    write_file(folder / "model-best.safetensors", "the user's own");
    const std::string own = "model-best.safetensors", index = "model.safetensors.index.json";
    using Set = std::set<std::string>;
    CHECK(export_filled(1, {}) == Set{own, "model.safetensors"});
    CHECK(export_filled(2, 100) ==
          Set{own, index, "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"});
    CHECK(export_filled(3, 1 << 20) == Set{own, index, "model-00001-of-00001.safetensors"});
    CHECK(export_filled(4, {}) == Set{own, "model.safetensors"});
  });
}

TEST_CASE("two jobs that export to one path at once leave one job's weights") {
  for (std::int64_t attempt = 0; attempt < 12; ++attempt) {
    const Scratch folder;
    std::atomic<int> ready = 0;
    const auto job = [&](float value) {
      run({2}, filled_with(value), [&](const Trainer& t) {
        ++ready;
        zc::detail::poll_until(zc::Seconds(30), [&] { return ready == 4; });
        zc::export_weights(t.optimizer, folder.path(),
                           {.max_file_bytes = attempt % 2 == 0 ? std::nullopt : std::optional(attempt)});
      });
    };
    auto other = std::async(std::launch::async, job, 1.0F);
    job(2);
    other.get();
    CHECK(imported_value(folder.path()) > 0);
  }
}

TEST_CASE("an export's file has one writer, which writes it once from start to end") {
  struct Appending : ck::Disk {
    std::atomic<off_t> end = 0;

    ssize_t write(int file, ck::Bytes from, off_t at) override {
      CHECK(end.fetch_add(std::ssize(from)) == at);
      return Disk::write(file, from, at);
    }
  };
  at_every_stage([](const Cluster& cluster, const Scratch& folder) {
    run(cluster, filled_with(1), [&](const Trainer& t) {
      Appending disk;
      ck::export_weights(zc::detail::core_of(t.optimizer), disk, folder.path(), {});
      CHECK(disk.end == (t.rank() == 0 ? static_cast<off_t>(fs::file_size(folder / "model.safetensors")) : 0));
    });
  });
}

TEST_CASE("an import notices that its file was replaced between one rank's opening it and another's") {
  struct Replacing : ck::Disk {
    fs::path replacement;

    int open(const fs::path& path, int flags) override {
      const int file = Disk::open(path, flags);
      if (!replacement.empty()) fs::rename(std::exchange(replacement, {}), path);
      return file;
    }
  };
  const Scratch folder;
  write_file(folder / "old", vectors({{"a", Values(3000, 1)}, {"b", Values(3000, 1)}}));
  write_file(folder / "new", vectors({{"a", Values(3000, 2)}, {"b", Values(3000, 2)}}));
  run({2}, filled_with(0), [&](const Trainer& t) {
    Replacing disk;
    if (t.rank() == 0) disk.replacement = folder / "new";
    check_mentions(error_of([&] { ck::import_weights(zc::detail::core_of(t.optimizer), disk, folder / "old", {}); }),
                   {"was replaced"});
    CHECK(t.read("a") == Values(3000, 0));
  });
}

TEST_CASE("a folder that some ranks cannot see is named as the cause") {
  const std::array<Scratch, 2> machines;
  save_filled({2}, 1, machines[0] / "saved");
  write_file(machines[0] / "weights", vectors({{"a", Values(3000, 1)}, {"b", Values(3000, 1)}}));
  run({2}, filled_with(0), [&](const Trainer& t) {
    if (::unshare(CLONE_FS) != 0) {
      MESSAGE("SKIPPED: threads cannot have working directories of their own here");
      return;
    }
    fs::current_path(machines[t.rank() == 0 ? 0 : 1].path());
    const std::initializer_list<std::string> words{"but rank 1 cannot", "shared file system"};
    check_mentions(error_of([&] { t.save("new"); }), words);
    check_mentions(error_of([&] { zc::load(t.optimizer, "saved"); }), words);
    check_mentions(error_of([&] { zc::load_newest(t.optimizer, "."); }), words);
    check_mentions(error_of([&] { zc::import_weights(t.optimizer, "weights"); }), words);
    zc::export_weights(t.optimizer, "saved", {.max_file_bytes = 100});  // which only rank 0 has to see
    if (t.rank() == 0) CHECK(imported_value(machines[0] / "saved") == 0);
  });
}

TEST_CASE("a background save completes while an exception unwinds the stack") {
  struct Slow : ck::Disk {
    int sync(int) override { return ::usleep(20'000); }
  };
  at_every_stage([](const Cluster& cluster, const Scratch& folder) {
    run(cluster, filled_with(1), [&](const Trainer& t) {
      Slow slow;
      const auto crash = [&] {
        const zc::BackgroundSave save =
            t.rank() == 0 ? t.save_in_background(folder.path()) : t.save_in_background(folder.path(), {}, slow);
        throw std::domain_error("the data ran out");
      };
      CHECK(error_of<std::domain_error>(crash) == "the data ran out");
    });
    CHECK(zc::newest_checkpoint(folder.path()) == folder.path());
  });
}

TEST_CASE("a background save that fails with no one waiting says so") {
  struct Full : ck::Disk {
    int rename(const fs::path&, const fs::path&) override { return errno = ENOSPC, -1; }
  } full;
  const Scratch folder;
  const auto save = [&](const Trainer& t) { static_cast<void>(t.save_in_background(folder.path(), {}, full)); };
  check_mentions(warnings_of([&] { run({}, filled_with(1), save); }),
                 {"save_in_background", "nothing waited", "No space"});
}

TEST_CASE("two running optimizers cannot save into one folder, but a later run can") {
  at_every_stage([](const Cluster& cluster, const Scratch& folder) {
    run({1, cluster.plan}, filled_with(1), [&](const Trainer& first) {
      run(cluster, filled_with(2), [&](const Trainer& second) {
        second.rig.barrier();
        if (second.rank() == 0) first.save(folder.path());
        check_mentions(error_of([&] { second.save(folder.path()); }), {"another optimizer", "a folder of its own"});
        zc::load(second.optimizer, folder.path());
        CHECK(second.read("a") == Values(3000, 1));
        second.save(folder.path());
      });
    });
    save_filled(cluster, 3, folder.path());
  });
}

TEST_CASE("non-finite weights replace no checkpoint or export unasked, and are not imported") {
  at_every_stage([](const Cluster& cluster, const Scratch& folder) {
    Values bad(3000, 1);
    bad[2999] = std::numeric_limits<float>::quiet_NaN();
    write_file(folder / "bad", vectors({{"a", Values(3000, 5)}, {"b", bad}}));
    run(cluster, filled_with(1), [&](const Trainer& t) {
      const std::initializer_list<std::string> words{"element 2999 of 'b' is", "allow_non_finite"};
      t.save(folder / "saved");
      zc::export_weights(t.optimizer, folder / "weights");
      check_mentions(error_of([&] { zc::import_weights(t.optimizer, folder / "bad"); }), words);
      CHECK(t.read("a") == Values(3000, 1));

      zc::import_weights(t.optimizer, folder / "bad", {.allow_non_finite = true});
      check_mentions(error_of([&] { t.save(folder / "saved"); }), words);
      check_mentions(error_of([&] { t.save_in_background(folder / "saved").wait(); }), words);
      check_mentions(error_of([&] { zc::export_weights(t.optimizer, folder / "weights"); }), words);
      t.save(folder / "post-mortem", {.allow_non_finite = true});
      zc::load(t.optimizer, folder / "saved");
      CHECK(t.read("b") == Values(3000, 1));
    });
    CHECK(imported_value(folder / "weights") == 1);
    const auto load = [&](const Trainer& t) { zc::load(t.optimizer, folder / "post-mortem"); };
    check_mentions(warnings_of([&] { run({}, filled_with(0), load); }), {"element 2999 of 'b'"});
  });
}

}  // namespace
}  // namespace checkpoint_test
