#include "checkpoint/faulty_disk.hpp"
#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

using Folders = std::set<std::string>;

void save_in_order(const Scratch& root, const Names& names) {
  run({2}, {{{"w", {300}}}}, [&](const Trainer& t) {
    for (const std::string& name : names) t.save(root / name);
  });
}

TEST_CASE("the newest checkpoint is the last complete one saved, whatever its name") {
  const Scratch root;
  CHECK_FALSE(zc::newest_checkpoint(root / "absent"));
  CHECK_FALSE(zc::newest_checkpoint(root.path()));
  save_in_order(root, {"z", "step-100", "step-20", "truncated", "incomplete", "unindexed", "garbled"});
  write_file(root / "notes.txt", "");
  fs::resize_file(state_file(root / "truncated", 1), 100);
  fs::remove(state_file(root / "incomplete", 0));
  fs::remove(root / "unindexed" / ck::index_name);
  write_file(root / "garbled" / ck::index_name, "{");
  CHECK(zc::newest_checkpoint(root.path()) == root / "step-20");
  CHECK(zc::newest_checkpoint(root / "z") == root / "z");
  run({}, {{{"w", {300}}}}, [&](const Trainer& t) {
    check_mentions(error_of([&] { return zc::load(t.optimizer, root.path()); }), {"newest_checkpoint"});
  });

  write_file(root / "garbled" / ck::index_name, R"({"format":"zerocore-checkpoint","version":4})");
  check_mentions(error_of([&] { return zc::newest_checkpoint(root.path()); }), {"garbled", "newer zerocore"});
}

TEST_CASE("a run that resumes from a machine whose clock was ahead still saves newer checkpoints") {
  const Scratch root;
  run({}, {{{"w", {3}}}}, [&](const Trainer& t) {
    zc::detail::core_of(t.optimizer).progress().history.stamps.push_back(100'000'000'000'000'000);
    t.save(root / "ahead");
  });
  run({}, {{{"w", {3}}}}, [&](const Trainer& t) {
    zc::load(t.optimizer, root / "ahead");
    t.save(root / "after");
  });
  CHECK(zc::newest_checkpoint(root.path()) == root / "after");
}

TEST_CASE("keeping the last checkpoints removes older ones and old debris, and nothing else") {
  const Scratch root;
  save_in_order(root, {"crashed", "damaged", "annotated", "old", "kept", "newest", "in progress"});
  unfinish(root / "crashed");
  unfinish(root / "in progress");
  fs::remove(state_file(root / "damaged", 0));
  write_file(root / "annotated/notes.txt", "");
  fs::create_directory(root / "empty");
  fs::create_directory_symlink("newest", root / "latest");

  CHECK_THROWS_AS(zc::keep_last_checkpoints(root.path(), 0), zc::UsageError);
  zc::run_on_threads(4, [&](const zc::ThreadComm&) { zc::keep_last_checkpoints(root.path(), 2); });
  CHECK(names_in(root.path()) == Folders{"damaged", "annotated", "kept", "newest", "in progress", "empty", "latest"});
  CHECK(names_in(root / "annotated") == Folders{"notes.txt"});
  CHECK(names_in(root / "kept").size() == 3);
}

TEST_CASE("the only checkpoint that loads outlives a damaged later one and a failed save") {
  for (const bool collectively : {true, false}) {
    const Scratch root;
    save_in_order(root, {"1", "2"});
    flip_a_bit(state_file(root / "2", 1));
    FaultyDisk full(root.path(), 4, FaultyDisk::Fault::death);
    run({2}, {{{"w", {300}}}}, [&](const Trainer& t) {
      CHECK(zc::load_newest(t.optimizer, root.path()).value().folder == root / "1");
      CHECK_THROWS_AS(t.save(root / "3", {}, full), zc::CheckpointError);
      collectively ? zc::keep_last_checkpoints(t.optimizer, root.path(), 1) : zc::keep_last_checkpoints(root.path(), 1);
      CHECK(zc::load_newest(t.optimizer, root.path()).value().folder == root / "1");
    });
  }
}

TEST_CASE("a post-mortem replaces no checkpoint, and is not resumed from") {
  const Scratch root, other;
  write_file(other / "bad", vectors({{"w", {std::numeric_limits<float>::infinity()}}}));
  run({}, {{{"w", {1}}}}, [&](const Trainer& t) {
    t.save(root / "good");
    zc::import_weights(t.optimizer, other / "bad", {.allow_non_finite = true});
    t.save(root / "post-mortem", {.allow_non_finite = true});
    zc::keep_last_checkpoints(t.optimizer, root.path(), 1);
    CHECK(zc::load_newest(t.optimizer, root.path()).value().folder == root / "good");
  });
}

TEST_CASE("two optimizers under one root each prune, and resume from, their own checkpoints") {
  const Scratch root;
  const Description generator{{{"g", {5}}}}, critic{{{"c", {5}}}};
  run({}, generator, [&](const Trainer& g) {
    run({}, critic, [&](const Trainer& c) {
      g.save(root / "generator-1");
      c.save(root / "critic-1");
      c.save(root / "critic-2");
      zc::keep_last_checkpoints(c.optimizer, root.path(), 1);
    });
  });
  zc::keep_last_checkpoints(root.path(), 1);
  CHECK(names_in(root.path()) == Folders{"generator-1", "critic-2"});
  run({2}, generator, [&](const Trainer& t) {
    CHECK(zc::load_newest(t.optimizer, root.path()).value().folder == root / "generator-1");
  });
}

TEST_CASE("a run that took only part of a checkpoint never prunes it") {
  const Scratch root;
  run({}, {{{"trunk", {5}}, {"head", {5}}}}, [&](const Trainer& t) { t.save(root / "base"); });
  run({}, {{{"trunk", {5}}}}, [&](const Trainer& t) {
    zc::load(t.optimizer, root / "base", {.allow_extra = true});
    for (const char* name : {"1", "2"}) t.save(root / name);
    zc::keep_last_checkpoints(t.optimizer, root.path(), 1);
  });
  CHECK(names_in(root.path()) == Folders{"base", "2"});
}

TEST_CASE("two runs of one model that trained at once are not guessed between") {
  const Scratch root;
  const Description model{{{"w", {5}}}};
  run({}, model, [&](const Trainer& a) {
    run({}, model, [&](const Trainer& b) {
      a.save(root / "a");
      b.save(root / "b");
    });
  });
  run({}, model, [&](const Trainer& t) {
    check_mentions(error_of([&] { zc::load_newest(t.optimizer, root.path()); }), {"two runs", "Load one by name"});
  });
}

TEST_CASE("a checkpoint that has lost its index, or one digit of its version, is skipped by name") {
  const Scratch root;
  save_in_order(root, {"good", "flipped", "lost"});
  std::string index = read_file(root / "flipped" / ck::index_name);
  index[index.find(R"("version":3)") + 10] = '7';
  write_file(root / "flipped" / ck::index_name, index);
  fs::remove(root / "lost" / ck::index_name);
  run({2}, {{{"w", {300}}}}, [&](const Trainer& t) {
    const zc::NewestLoad newest = zc::load_newest(t.optimizer, root.path()).value();
    CHECK(newest.folder == root / "good");
    REQUIRE(newest.skipped.size() == 2);
    check_mentions(newest.skipped[0].problem, {"lost", "has lost its"});
    check_mentions(newest.skipped[1].problem, {"flipped", "checksum"});
    for (const zc::CheckpointInfo& info : newest.skipped) CHECK(info.state == zc::CheckpointState::damaged);
  });
}

/// Runs `hook` before one of the files is opened, which then fails if it has set errno.
struct OpeningDisk : ck::Disk {
  int opens_left = 0;
  std::function<void()> hook;

  int open(const fs::path& path, int flags) override {
    errno = 0;
    if (opens_left-- == 0) hook();
    return errno == EMFILE ? -1 : Disk::open(path, flags);
  }
};

TEST_CASE("running out of file descriptors is not damage, and is no reason to take an older checkpoint") {
  const Scratch root;
  save_in_order(root, {"old", "new"});
  run({}, {{{"w", {300}}}}, [&](const Trainer& t) {
    OpeningDisk disk;
    disk.hook = [] { errno = EMFILE; };
    for (int open = 0; disk.opens_left <= 0; ++open) {
      disk.opens_left = open;
      const std::string error = error_of([&] {
        CHECK(ck::load_newest(zc::detail::core_of(t.optimizer), disk, root.path(), {}).value().folder == root / "new");
      });
      if (error != no_error) check_mentions(error, {"Too many open files"});
      CHECK(error.find("damaged") == std::string::npos);
    }
  });
}

TEST_CASE("load_newest looks again whenever another process saves and prunes meanwhile") {
  const Scratch root;
  const Description model{{{"w", {1}}}};
  run({}, model, [&](const Trainer& writer) {
    float saves = 0;
    OpeningDisk disk;
    disk.hook = [&] {
      writer.rig.write(0, Values{++saves});
      writer.save(root / std::to_string(saves));
      zc::keep_last_checkpoints(writer.optimizer, root.path(), 1);
    };
    disk.hook();
    for (int open = 0; disk.opens_left <= 0; ++open) {
      disk.opens_left = open;
      run({}, model, [&](const Trainer& reader) {
        CHECK(ck::load_newest(zc::detail::core_of(reader.optimizer), disk, root.path(), {}));
        CHECK(reader.read("w")[0] >= saves - 1);
      });
    }
    CHECK(saves > 3);
  });
}

}  // namespace
}  // namespace checkpoint_test
