#include <cstdint>
#include <map>

#include <zerocore/comm/transport.hpp>
#include <zerocore/device/host_device.hpp>
#include <zerocore/engine/memory/pool.hpp>
#include <zerocore/numeric/half.hpp>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

TEST_CASE("a loan that a failed transfer may yet write to keeps its memory after the pool has gone") {
  zc::HostDevice device;
  zc::detail::BoundHardware hardware(device);
  zc::detail::Streams streams(nullptr, {zc::InstructionSet::portable, 1}, zc::Seconds(1));
  zc::detail::Allocator allocator(hardware, streams, std::nullopt, 0);
  {
    zc::detail::Pool pool(allocator, zc::Memory::host, {1024, 1024});
    zc::detail::Owners owners{pool.try_lend(256)};
    zc::detail::keep_for_ever(owners);
  }
  CHECK(allocator.usage().total_bytes() == 1024);
}

TEST_CASE("one huge embedding is given one buffer, though other reductions were in flight before it") {
  constexpr std::int64_t huge = 1 << 16;
  run(compositions().front(), sized_model({huge, 256, 256}, true), busy_setup(2, {.stage = 2}), [](Rig& rig) {
    const std::int64_t before = rig.memory().total_bytes();
    const Rig::Pass pass = rig.begin_pass();
    for (const std::size_t unit : {2U, 1U, 0U}) {
      const Rig::Gradients gradients = pass.open(unit);
      gradients.give(unit, Values(rig.model().tensors[unit].size(), 1));
      gradients.commit();
    }
    pass.finish();
    CHECK(rig.step().applied());
    CHECK(rig.memory().total_bytes() - before == huge * std::int64_t{sizeof(zc::bf16)});
  });
}

TEST_CASE("buffers that are borrowed and returned in any order never overlap, and join up again") {
  constexpr std::int64_t largest = 2048;
  Description model;
  for (std::size_t unit = 0; unit < 40; ++unit) {
    const auto size = unit == 0 ? largest : static_cast<std::int64_t>(1 + scramble(1, unit) % 1500);
    model.tensors.push_back({.name = "p" + std::to_string(unit), .shape = {size}, .unit = unit});
  }
  run(compositions().front(), model, {}, [&](Rig& rig) {
    // A step's first gradient goes straight into the sum, and borrows nothing.
    for (std::size_t param = 0; param < model.tensors.size(); ++param)
      rig.give(param, Values(model.tensors[param].size()));
    const Rig::Pass pass = rig.begin_pass();
    std::map<std::size_t, Rig::Gradients> open;
    const auto own_values = [&](std::size_t unit) { return Values(model.tensors[unit].size(), float(unit + 1)); };
    for (std::uint64_t turn = 0; turn < 600; ++turn) {
      const std::size_t unit = scramble(2, turn) % model.tensors.size();
      if (const auto found = open.find(unit); found != open.end()) {
        CHECK(found->second.values(unit) == own_values(unit));
        open.erase(found);
      } else {
        open.emplace(unit, pass.open(unit)).first->second.give(unit, own_values(unit));
      }
    }
    open.clear();

    // Every slab fits the first unit, so all that the pool holds can be lent again as openings of it.
    const std::int64_t held = rig.memory().total_bytes();
    const std::int64_t slabs = rig.memory().bytes(zc::MemoryKind::buffers) / (largest * std::int64_t{sizeof(zc::bf16)});
    REQUIRE(slabs > 1);
    for (std::size_t slab = 0; slab < static_cast<std::size_t>(slabs); ++slab) {
      open.emplace(slab, pass.open(0)).first->second.give(0, own_values(0));
    }
    CHECK(rig.memory().total_bytes() == held);
  });
}

}  // namespace
}  // namespace harness
