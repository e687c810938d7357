#include <cmath>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

void check_not_built(const std::function<void(Tensor&, Setup&)>& alter, std::initializer_list<std::string_view> words) {
  Description model = sized_model({4, 4});
  Setup setup = busy_setup(2, {.stage = 2});
  alter(model.tensors[1], setup);
  const Composition& composition = compositions().front();
  composition.launch(
      2, [&](zc::ThreadComm comm) { check_throws([&] { composition.make(composition, model, setup, comm); }, words); });
}

TEST_CASE("a bad manifest is refused on every rank, with its cause") {
  check_not_built([](Tensor& t, Setup&) { t.name = "p0"; }, {"duplicate", "'p0'"});
  check_not_built([](Tensor& t, Setup&) { t.aliases = {"p0"}; }, {"duplicate", "'p0'"});
  check_not_built([](Tensor& t, Setup&) { t.name = ""; }, {"empty name"});
  check_not_built([](Tensor& t, Setup&) { t.shape = {0, -3}; }, {"'p1'", "negative", "-3"});
  check_not_built([](Tensor& t, Setup&) { t.shape = {1LL << 32, 1LL << 32}; }, {"'p1'", "overflows"});
  check_not_built([](Tensor& t, Setup&) { t.group = 2; }, {"'p1'", "unknown group 2"});
  check_not_built([](Tensor& t, Setup&) { t.group = -1; }, {"'p1'", "negative group"});
}

TEST_CASE("bad options are refused on every rank, by name") {
  check_not_built([](Tensor&, Setup& s) { s.options.groups.clear(); }, {"no groups"});
  check_not_built([](Tensor&, Setup& s) { s.options.groups[1].lr = not_a_number; }, {"lr of group 1 is nan"});
  check_not_built([](Tensor&, Setup& s) { s.options.groups[0].lr = -1; }, {"lr of group 0 is -1"});
  check_not_built([](Tensor&, Setup& s) { s.options.groups[0].weight_decay = HUGE_VAL; }, {"weight_decay", "finite"});
  check_not_built([](Tensor&, Setup& s) { s.options.max_grad_norm = 0; }, {"max_grad_norm is 0"});
  check_not_built([](Tensor&, Setup& s) { s.options.max_grad_norm = not_a_number; }, {"max_grad_norm is nan"});
  check_not_built([](Tensor&, Setup& s) { s.options.chunk_bytes = -1; }, {"chunk_bytes is -1"});
  check_not_built([](Tensor&, Setup& s) { s.options.prefetch_depth = -1; }, {"prefetch_depth is -1"});
  check_not_built([](Tensor&, Setup& s) { s.options.threads = -1; }, {"threads is -1"});
  check_not_built([](Tensor&, Setup& s) { s.options.timeout = zc::Seconds(0); }, {"timeout is 0"});
  check_not_built([](Tensor&, Setup& s) { s.options.skip_limit = 0; }, {"skip_limit is 0"});
  const bool has_neon = zc::available_instruction_sets().back() == zc::InstructionSet::neon;
  const zc::InstructionSet foreign = has_neon ? zc::InstructionSet::avx2 : zc::InstructionSet::neon;
  check_not_built([&](Tensor&, Setup& s) { s.options.instruction_set = foreign; }, {to_string(foreign)});
}

TEST_CASE("an impossible shard plan is refused, with its unit") {
  check_not_built([](Tensor&, Setup& s) { s.plan.stage = 4; }, {"'unit0'", "stage 4"});
  check_not_built([](Tensor&, Setup& s) { s.plan.shards = 3; }, {"'unit0'", "does not divide"});
  check_not_built([](Tensor&, Setup& s) { s.plan.parameters_per_cut = 1; }, {"'unit0'", "parameters_per_cut"});
}

/// At every stage. Whatever was refused, the next step must be right.
void misuse(const std::function<void(Twin&, Rig&)>& body) {
  for (int stage = 0; stage <= 3; ++stage) {
    run_twins(compositions().front(), mixed_model(), busy_setup(2, {.stage = stage}), [&](Twin& twin) {
      body(twin, twin.rig);
      twin.pass();
      CHECK(twin.step().applied());
    });
  }
}

void check_weights_cannot_change(Rig& rig, std::string_view cause) {
  check_throws([&] { rig.step(); }, {"step()", cause});
  check_throws([&] { static_cast<void>(rig.prepare_step()); }, {"prepare_step()", cause});
  check_throws([&] { rig.discard_gradients(); }, {"discard_gradients()", cause});
  check_throws([&] { rig.write(4, Values(5)); }, {"write('bias')", cause});
}

TEST_CASE("there is no step or write while a handle lives") {
  misuse([](Twin&, Rig& rig) {
    {
      const Rig::Weights weights = rig.gather(1);
      check_weights_cannot_change(rig, "'unit1' are gathered");
    }
    const Rig::Pass pass = rig.begin_pass();
    check_weights_cannot_change(rig, "a pass is open");
    check_throws([&] { rig.set_frozen(0, true); }, {"freeze()", "a pass is open"});
    const Rig::Gradients gradients = pass.open(0);
    pass.finish();
    check_weights_cannot_change(rig, "gradients are open");
    gradients.commit();
  });
}

TEST_CASE("a prepared step must end before anything else begins, and not while weights are gathered") {
  misuse([](Twin& twin, Rig& rig) {
    twin.pass();
    const Rig::PreparedStep prepared = rig.prepare_step();
    check_weights_cannot_change(rig, "prepared step");
    check_throws([&] { static_cast<void>(rig.begin_pass()); }, {"begin_pass()", "prepared step"});
    check_throws([&] { rig.set_frozen(0, true); }, {"freeze()", "prepared step"});
    {
      const Rig::Weights weights = rig.gather(0);
      check_throws([&] { prepared.apply(); }, {"apply()", "'unit0' are gathered"});
    }
    CHECK(step_difference(prepared.apply(), twin.reference.step()) == "");
    check_throws([&] { prepared.skip(); }, {"skip()", "has ended"});
  });
}

TEST_CASE("one rank's pending gradients stop a write on all, and are kept") {
  misuse([](Twin& twin, Rig& rig) {
    twin.pass([](int rank, std::size_t) { return rank == 1; });
    check_throws([&] { rig.write(4, Values(5)); }, {"write('bias')", "gradients pending"});
    if (rig.rank() == 1) check_throws([&] { rig.set_frozen(0, true); }, {"freeze()", "gradients pending"});
  });
}

TEST_CASE("a handle refuses another unit's parameter, a wrong size, and any use after its end") {
  misuse([](Twin&, Rig& rig) {
    check_throws([&] { static_cast<void>(rig.gather(0).values(1)); }, {"'weight'", "'unit1'", "'unit0'"});
    const Rig::Pass pass = rig.begin_pass();
    const Rig::Gradients gradients = pass.open(1);
    for (const By by : {By::add, By::view}) {
      check_throws([&] { gradients.give(0, Values(703), by); }, {"'embed'", "'unit0'", "'unit1'"});
      check_throws([&] { gradients.give(3, Values(200), by); }, {"'table'", "trainable = false"});
    }
    check_throws([&] { gradients.mark_unused(0); }, {"'embed'", "'unit0'"});
    check_throws([&] { gradients.give(4, Values(6)); }, {"'bias' has 5 elements", "given 6"});
    gradients.commit();
    check_throws([&] { gradients.commit(); }, {"commit()", "has ended"});
    check_throws([&] { gradients.give(4, Values(5)); }, {"add()", "has ended"});
    pass.finish();
    check_throws([&] { pass.finish(); }, {"finish()", "has ended"});
    check_throws([&] { static_cast<void>(pass.open(0)); }, {"open()", "has ended"});
  });
}

TEST_CASE("bad arguments are refused") {
  misuse([](Twin&, Rig& rig) {
    check_throws([&] { static_cast<void>(rig.gather(4)); }, {"unknown unit"});
    const Rig::Pass pass = rig.begin_pass();
    check_throws([&] { static_cast<void>(pass.open(4)); }, {"unknown unit"});
    pass.finish();
    check_throws([&] { static_cast<void>(rig.read(8)); }, {"unknown parameter"});
    check_throws([&] { rig.set_frozen(8, true); }, {"unknown parameter"});
    check_throws([&] { rig.set_frozen(3, false); }, {"'table'", "trainable = false"});
    check_throws([&] { rig.write(4, Values(6)); }, {"write('bias')", "6 values for 5 elements"});
    check_throws([&] { rig.set_group(2, {}); }, {"unknown group 2"});
    check_throws([&] { rig.barrier(zc::Seconds(-1)); }, {"timeout is -1"});
  });
}

TEST_CASE("a rate or a factor that has become NaN is refused before it reaches a weight") {
  misuse([](Twin& twin, Rig& rig) {
    rig.give(4, Values(5, 1));
    check_throws([&] { rig.step({.gradient_factor = not_a_number}); }, {"gradient factor is nan"});
    rig.give(4, Values(5, 1));
    rig.set_group(1, {.lr = not_a_number});
    check_throws([&] { rig.step(); }, {"lr of group 1 is nan"});
    rig.set_group(1, twin.reference.group(1));
  });
}

}  // namespace
}  // namespace harness
