#include <thread>

#include "checkpoint/faulty_disk.hpp"
#include "checkpoint/trainer.hpp"
#include "support/heap.hpp"

namespace checkpoint_test {
namespace {

TEST_CASE("a background save holds the step at which it began, whatever happens meanwhile") {
  const Scratch scratch;
  const Snapshot at_step_5 = state_after({}, varied_model(), [](const Trainer& t) { t.train(1, 5); });
  run({2}, varied_model(), [&](const Trainer& t) {
    HeldDisk disk;
    std::vector<std::byte> position{std::byte{5}};
    t.train(1, 5);
    zc::BackgroundSave saving = t.save_in_background(scratch / "5", {position}, disk);
    position[0] = std::byte{6};
    t.train(6, 6);
    check_mentions(error_of([&] { t.save(scratch / "5"); }), {"another save"});
    t.save(scratch / "6");
    zc::keep_last_checkpoints(scratch.path(), 1);
    CHECK_FALSE(fs::exists(scratch / "5" / ck::index_name));
    t.rig.barrier();
    disk.let_go.set_value();
    saving.wait();
    saving.wait();
  });
  CHECK(differences(loaded_state(scratch / "5"), at_step_5) == "");
  CHECK(zc::read_user_data(scratch / "5", 1) == std::vector{std::byte{5}});
  CHECK(zc::newest_checkpoint(scratch.path()) == scratch / "6");
}

TEST_CASE("a background save is committed with no further call, once the slowest rank is done") {
  const Scratch scratch;
  const Snapshot saved = state_after({2}, varied_model(), [&](const Trainer& t) {
    HeldDisk disk;
    const zc::BackgroundSave dropped = t.save_in_background(scratch.path(), {}, disk);
    while (t.rank() == 1 && state_file(scratch.path(), 0).empty()) std::this_thread::yield();
    if (t.rank() == 1) CHECK_FALSE(fs::exists(scratch / ck::index_name));
    disk.let_go.set_value();
  });
  CHECK(differences(loaded_state(scratch.path()), saved) == "");
}

using harness::heap_bytes;

/// Notes the heap's size whenever data moves.
struct WatchingDisk : ck::Disk {
  std::int64_t before = heap_bytes();
  std::int64_t peak = 0;

  ssize_t read(int file, std::span<std::byte> to, off_t at) override { return note(Disk::read(file, to, at)); }
  ssize_t write(int file, ck::Bytes from, off_t at) override { return note(Disk::write(file, from, at)); }
  int sync(int) override { return 0; }

  ssize_t note(ssize_t result) {
    peak = std::max(peak, heap_bytes() - before);
    return result;
  }
};

TEST_CASE("files need under 1 MiB of memory, and a background save one copy more") {
  constexpr std::int64_t elements = 1 << 20;
  const Scratch scratch;
  run({}, {{{"w", {elements}}}}, [&](const Trainer& t) {
    WatchingDisk disk;
    t.save(scratch / "state", {}, disk);
    ck::load(zc::detail::core_of(t.optimizer), disk, scratch / "state", {});
    ck::export_weights(zc::detail::core_of(t.optimizer), disk, scratch / "weights", {.type = zc::ExportType::bf16});
    ck::import_weights(zc::detail::core_of(t.optimizer), disk, scratch / "weights", {});
    CHECK(disk.peak < 1 << 20);
    zc::BackgroundSave saving = t.save_in_background(scratch / "state", {}, disk);
    saving.wait();
    CHECK(disk.peak > 12 * elements);
    CHECK(disk.peak < 12 * elements + (1 << 20));
    CHECK(heap_bytes() - disk.before < 1 << 16);
  });
}

}  // namespace
}  // namespace checkpoint_test
