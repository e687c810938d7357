#include <zerocore/engine/state/progress.hpp>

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

  write_file(root / "garbled" / ck::index_name, R"({"format":"zerocore-checkpoint","version":3})");
  check_mentions(error_of([&] { return zc::newest_checkpoint(root.path()); }), {"garbled", "newer zerocore"});
}

TEST_CASE("a run that resumes from a machine whose clock was ahead still saves newer checkpoints") {
  const Scratch root;
  run({}, {{{"w", {3}}}}, [&](const Trainer& t) {
    zc::detail::core_of(t.optimizer).progress().checkpoint_stamps.push_back(100'000'000'000'000'000);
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
  fs::remove(root / "crashed" / ck::index_name);
  fs::remove(root / "in progress" / ck::index_name);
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

}  // namespace
}  // namespace checkpoint_test
