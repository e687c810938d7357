#include <spawn.h>
#include <sys/wait.h>

#include "checkpoint/trainer.hpp"

// Files go both ways between the library and python_peer.py, which uses the `safetensors` package. tests/run sets
// ZEROCORE_TEST_PYTHON to an interpreter that has what it imports.

extern char** environ;

namespace checkpoint_test {
namespace {

const char* python() { return std::getenv("ZEROCORE_TEST_PYTHON"); }

bool python_peer(const char* task, const fs::path& folder) {
  std::string words[] = {python(), CHECKPOINT_TEST_FOLDER "/python_peer.py", task, folder};
  char* arguments[] = {words[0].data(), words[1].data(), words[2].data(), words[3].data(), nullptr};
  pid_t child = 0;
  int status = 0;
  return ::posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments, environ) == 0 &&
         ::waitpid(child, &status, 0) == child && status == 0;
}

/// As in python_peer.py.
Description shared_model() {
  return {{{.name = "wte", .shape = {301, 257}, .aliases = {"lm_head"}},
           {.name = "層/\"в\"\\\n.😀", .shape = {3}},
           {.name = "scalar", .shape = {}, .unit = 1},
           {.name = "empty", .shape = {0, 4}, .unit = 1},
           {.name = "norm", .shape = {5}, .unit = 1, .keep_fp32 = true}}};
}

Values shared_values(std::size_t size, std::size_t period, float divisor) {
  Values values(size);
  for (std::size_t i = 0; i < size; ++i) values[i] = (static_cast<float>(i % period) - 100) / divisor;
  return values;
}

TEST_CASE("what Python's safetensors writes is imported" * doctest::skip(python() == nullptr)) {
  const Scratch scratch;
  REQUIRE(python_peer("write", scratch.path()));
  for (const char* name : {"f32.safetensors", "f16.safetensors", "bf16.safetensors", "set", "unaligned.safetensors"}) {
    run({3, {.stage = 3}}, shared_model(), [&](const Trainer& t) {
      CHECK(zc::import_weights(t.optimizer, scratch / name, {.allow_extra = true}).extra() == Names{"position_ids"});
      for (const harness::Tensor& tensor : t.rig.model().tensors) {
        CHECK_MESSAGE((t.read(tensor.name) == shared_values(tensor.size(), 251, 8)), tensor.name, " of ", name);
      }
    });
  }
}

TEST_CASE("Python reads exports, and a checkpoint by its specification" * doctest::skip(python() == nullptr)) {
  const Scratch scratch;
  run({4, {3, 2}}, shared_model(), [&](const Trainer& t) {
    t.step_with(0.5);
    for (const harness::Tensor& tensor : t.rig.model().tensors) {
      t.rig.write(t.id(tensor.name), shared_values(tensor.size(), 9973, 7));
    }
    zc::export_weights(t.optimizer, scratch / "f32.safetensors");
    zc::export_weights(t.optimizer, scratch / "f16.safetensors", {.type = zc::ExportType::f16});
    zc::export_weights(t.optimizer, scratch / "set/", {.type = zc::ExportType::bf16, .max_file_bytes = 160'000});
    t.save(scratch / "checkpoint");
  });
  CHECK(python_peer("read", scratch.path()));
}

}  // namespace
}  // namespace checkpoint_test
