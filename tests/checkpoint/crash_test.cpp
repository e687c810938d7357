#include "checkpoint/faulty_disk.hpp"
#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

using Fault = FaultyDisk::Fault;

/// Runs `attempt` on a copy of `start`, with a fault at each call that changes the disk in turn, and at last with none.
/// `attempt` says whether it succeeded. `check` then sees what is on the disk, and all that a power cut could leave.
void with_each_fault(const fs::path& start, const std::function<bool(FaultyDisk&, const fs::path&)>& attempt,
                     const std::function<void(const fs::path&, bool succeeded)>& check) {
  for (const Fault fault : {Fault::once, Fault::death}) {
    int call = 0;
    for (bool failed = true; failed; ++call) {
      INFO("a fault of kind ", static_cast<int>(fault), " at call ", call);
      const Scratch root;
      fs::copy(start, root.path(), fs::copy_options::recursive);
      FaultyDisk disk(root.path(), call, fault);
      const bool succeeded = attempt(disk, root.path());
      failed = disk.failed();
      CHECK((succeeded || failed));
      check(root.path(), succeeded);
      for (std::size_t outcome = 0; outcome < disk.outcomes(); ++outcome) {
        const Scratch after_power_cut;
        disk.write_outcome(outcome, after_power_cut.path());
        check(after_power_cut.path(), succeeded);
      }
    }
    CHECK(call > 5);
  }
}

/// Whether the program succeeded on two ranks. Both must say the same, and be able to train on.
bool succeeds(int steps, const Program& program) {
  std::string errors[2];
  run({2}, varied_model(), [&](const Trainer& t) {
    t.train(1, steps);
    errors[t.rank()] = error_of([&] { program(t); });
    t.step_with(1);
  });
  if (errors[0] == no_error && errors[1] == no_error) return true;
  for (const std::string& error : errors) check_mentions(error, {"No space left on device", "zerocore-test-"});
  return false;
}

TEST_CASE("whenever a save over a checkpoint fails or dies, the old or the new one loads whole") {
  const Scratch start;
  const Snapshot old_state = saved_state({3}, 1, start.path());
  const Snapshot new_state = state_after({}, varied_model(), [](const Trainer& t) { t.train(1, 2); });
  write_file(start / "state-1-0.safetensors.partial", "left by a crash");
  for (const bool background : {false, true}) {
    with_each_fault(
        start.path(),
        [&](FaultyDisk& disk, const fs::path& root) {
          return succeeds(2, [&](const Trainer& t) {
            background ? t.save_in_background(root, {}, disk).wait() : t.save(root, {}, disk);
          });
        },
        [&](const fs::path& root, bool succeeded) {
          const Snapshot loaded = loaded_state(root);
          CHECK((loaded == new_state || (!succeeded && loaded == old_state)));
        });
  }
}

TEST_CASE("whenever a save to a new folder fails or dies, the newest complete checkpoint loads whole") {
  const Scratch start;
  const Snapshot old_state = saved_state({2}, 1, start / "10");
  const Snapshot new_state = state_after({}, varied_model(), [](const Trainer& t) { t.train(1, 2); });
  with_each_fault(
      start.path(),
      [](FaultyDisk& disk, const fs::path& root) {
        return succeeds(2, [&](const Trainer& t) { t.save(root / "20", {}, disk); });
      },
      [&](const fs::path& root, bool succeeded) {
        const fs::path newest = zc::newest_checkpoint(root).value();
        CHECK((newest == root / "20" || !succeeded));
        CHECK((loaded_state(newest) == (newest == root / "20" ? new_state : old_state)));
      });
}

TEST_CASE("a second crash cannot undo what the first one left") {
  const Scratch start;
  const Snapshot old_state = saved_state({}, 1, start.path());
  const Snapshot new_state = state_after({}, varied_model(), [](const Trainer& t) { t.train(1, 2); });
  for (int call = 0; call < 12; ++call) {
    const Scratch root;
    fs::copy(start.path(), root.path());
    FaultyDisk disk(root.path(), call, Fault::death);
    run({}, varied_model(), [&](const Trainer& t) {
      t.train(1, 2);
      error_of([&] { t.save(root.path(), {}, disk); });
      disk.fail_again_at(1);
      CHECK_THROWS_AS(t.save(root.path(), {}, disk), zc::CheckpointError);
    });
    for (std::size_t outcome = 0; outcome < disk.outcomes(); ++outcome) {
      const Scratch after_power_cut;
      disk.write_outcome(outcome, after_power_cut.path());
      const Snapshot loaded = loaded_state(after_power_cut.path());
      CHECK((loaded == new_state || loaded == old_state));
    }
  }
}

TEST_CASE("whenever an export over another fails or dies, no mixture of the two can be imported") {
  const Description model{{{"a", {300}}, {"b", {300}}}};
  for (const bool indexed : {false, true}) {
    const zc::ExportOptions options{.max_file_bytes = indexed ? std::optional<std::int64_t>(1) : std::nullopt};
    const Scratch start;
    const Snapshot old_state = state_after(
        {}, blank(model), [&](const Trainer& t) { zc::export_weights(t.optimizer, start.path(), options); });
    const Snapshot new_state = state_after({}, model, [](const Trainer&) {});
    with_each_fault(
        start.path(),
        [&](FaultyDisk& disk, const fs::path& root) {
          std::string error;
          run({}, model, [&](const Trainer& t) {
            error = error_of([&] { ck::export_weights(zc::detail::core_of(t.optimizer), disk, root, options); });
          });
          return error == no_error;
        },
        [&](const fs::path& root, bool succeeded) {
          if (indexed && !succeeded && !fs::exists(root / "model.safetensors.index.json")) return;
          const Snapshot loaded =
              state_after({}, model, [&](const Trainer& t) { zc::import_weights(t.optimizer, root); });
          CHECK((loaded == new_state || (!succeeded && loaded == old_state)));
        });
  }
}

TEST_CASE("whenever pruning fails or dies, each checkpoint is whole or looks unfinished") {
  const Scratch start;
  const Snapshot older = saved_state({2}, 1, start / "a");
  const Snapshot newer = state_after({}, blank(), [&](const Trainer& t) {
    zc::load(t.optimizer, start / "a");
    t.train(2, 2);
    t.save(start / "b");
  });
  with_each_fault(
      start.path(),
      [](FaultyDisk& disk, const fs::path& root) {
        return error_of([&] { prune(nullptr, disk, root, 1); }) == no_error;
      },
      [&](const fs::path& root, bool) {
        for (const auto& info : zc::list_checkpoints(root)) CHECK(info.state != zc::CheckpointState::damaged);
        CHECK((loaded_state(root / "b") == newer));
        if (fs::exists(root / "a" / ck::index_name)) CHECK((loaded_state(root / "a") == older));
      });
}

TEST_CASE("a rank that is lost in mid-save ends the others' save, and the checkpoint before it stands") {
  struct : ck::Disk {
    int rename(const fs::path&, const fs::path&) override { throw zc::CommError("this rank is gone"); }
  } last_call;
  const Scratch scratch;
  const Snapshot old_state = saved_state({2}, 1, scratch.path());
  const auto lose_rank_1 = [&](const Trainer& t) {
    t.train(1, 2);
    if (t.rank() == 1) return t.save(scratch.path(), {}, last_call);
    CHECK_THROWS_AS(t.save(scratch.path()), zc::CommError);
  };
  CHECK_THROWS_AS(run({2}, varied_model(), lose_rank_1), zc::CommError);
  CHECK(differences(loaded_state(scratch.path()), old_state) == "");
}

TEST_CASE("a save frees the space of crashed and failed saves, and leaves the user's files") {
  const Scratch scratch;
  saved_state({3}, 1, scratch.path());
  std::set<std::string> kept = names_in(scratch.path());
  for (const char* name : {"state-7-0.safetensors", "state-7-1.safetensors.partial", "state-7-index.partial"}) {
    write_file(scratch / name, "left by a crash");
  }
  for (const char* name :
       {"index.json", "state-7-0.safetensors.bak", "state-of-the-art.safetensors", "state-07-0.safetensors"}) {
    write_file(scratch / name, "the user's");
    kept.insert(name);
  }
  FaultyDisk full(scratch.path(), 9, Fault::once);
  CHECK_FALSE(succeeds(1, [&](const Trainer& t) { t.save(scratch.path(), {}, full); }));
  CHECK(names_in(scratch.path()) == kept);

  saved_state({}, 1, scratch.path());
  CHECK(names_in(scratch.path()).size() == kept.size() - 2);
}

TEST_CASE("ranks that do not share a file system are told so, and commit nothing") {
  struct : ck::Disk {
    int rename(const fs::path& from, const fs::path&) override { return remove(from); }
  } elsewhere;
  const Scratch scratch;
  run({2}, varied_model(), [&](const Trainer& t) {
    check_mentions(error_of([&] { t.save(scratch.path(), {}, t.rank() == 1 ? elsewhere : ck::real_disk()); }),
                   {"-1.safetensors", "file system that they share"});
  });
  CHECK(names_in(scratch.path()).empty());
}

}  // namespace
}  // namespace checkpoint_test
