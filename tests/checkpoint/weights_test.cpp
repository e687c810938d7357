#include "checkpoint/faulty_disk.hpp"
#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

/// A file of fp32 vectors, put together without the library.
std::string vectors(const std::map<std::string, std::vector<float>>& tensors) {
  std::string header;
  std::string data;
  for (const auto& [name, values] : tensors) {
    header += zc::detail::text(header.empty() ? "{\"" : ",\"", name, R"(":{"dtype":"F32","shape":[)", values.size(),
                               R"(],"data_offsets":[)", data.size(), ",", data.size() + 4 * values.size(), "]}");
    data.append(reinterpret_cast<const char*>(values.data()), 4 * values.size());
  }
  return safetensors(header + "}", data);
}

TEST_CASE("an import sets the masters, so the next step starts from it") {
  const Scratch scratch;
  write_file(scratch / "five", vectors({{"w", std::vector<float>(300, 5)}}));
  for (int stage = 0; stage < 4; ++stage) {
    run({Kind::f32_sgd, 2, {.stage = stage}}, {{{"w", {300}, 1}}}, [&](const Trainer& t) {
      zc::import_weights(t.optimizer, scratch / "five");
      CHECK(t.weights(t.id("w")) == std::vector<float>(300, 5));
      t.rate(1) = 0.25;
      t.backward([](zc::ParamId, std::size_t, float) { return 1.0F; });
      t.optimizer.step();
      CHECK(t.weights(t.id("w")) == std::vector<float>(300, 4.75));
    });
  }
}

TEST_CASE("an export has the same bytes from any cluster, and imports exactly") {
  const Scratch scratch;
  const Snapshot start =
      state_after({}, varied_net(), [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch / "one"); });
  for (const Cluster& cluster : {Cluster{Kind::bf16, 3, {.stage = 0}}, Cluster{Kind::bf16, 4, {3, 2, 1}, 256}}) {
    run(cluster, varied_net(), [&](const Trainer& t) {
      zc::export_weights(t.optimizer, scratch / "many");
      zc::export_weights(t.optimizer, scratch / "set/", {.max_file_bytes = 3000});
    });
    CHECK(read_file(scratch / "many") == read_file(scratch / "one"));
    CHECK(names_in(scratch / "set").contains("model-00003-of-00004.safetensors"));
    for (const char* name : {"many", "set", "set/model.safetensors.index.json"}) {
      const auto import = [&](const Trainer& t) { zc::import_weights(t.optimizer, scratch / name); };
      CHECK(differences(state_after(cluster, varied_net().starting_at(9), import), start) == "");
    }
  }
}

TEST_CASE("an export of two tied pairs can be loaded under all four names") {
  const Scratch scratch;
  const Net tied{{{"a", {300}}, {"bb", {5}}}, {{"tied to a", "a"}, {"tied to bb", "bb"}}};
  const Snapshot saved = state_after({Kind::bf16, 2, {.stage = 3}}, tied,
                                     [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch.path()); });
  const Net untied{{{"a", {300}}, {"bb", {5}}, {"tied to a", {300}}, {"tied to bb", {5}}}, {}, 9};
  const Snapshot loaded =
      state_after({}, untied, [&](const Trainer& t) { zc::import_weights(t.optimizer, scratch.path()); });
  for (const std::string name : {"a", "bb"}) {
    CHECK(loaded.at(name) == saved.at(name));
    CHECK(loaded.at("tied to " + name) == saved.at(name));
  }
}

TEST_CASE("one name of a tied pair is enough, and two that differ are refused") {
  const Scratch scratch;
  write_file(scratch / "alias", vectors({{"head", {1, 2}}}));
  write_file(scratch / "both", vectors({{"head", {3, 4}}, {"embed", {3, 5}}}));
  run({Kind::bf16, 2}, {{{"embed", {2}}}, {{"head", "embed"}}}, [&](const Trainer& t) {
    CHECK(zc::import_weights(t.optimizer, scratch / "alias").missing().empty());
    check_mentions(error_of([&] { zc::import_weights(t.optimizer, scratch / "both"); }),
                   {"'embed' and 'head'", "ties"});
    CHECK(t.read("embed") == std::vector<float>{1, 2});
  });
}

TEST_CASE("weights that do not fit are refused by name, or listed where that is allowed") {
  const Scratch scratch;
  write_file(scratch / "names", vectors({{"a", {1, 2}}, {"other", {3}}}));
  write_file(scratch / "shape", vectors({{"a", {1, 2}}, {"b", {3, 4}}}));
  write_file(scratch / "type", safetensors(R"({"b":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}})", "1234"));
  run({Kind::bf16, 2}, {{{"a", {2}}, {"b", {1}}}}, [&](const Trainer& t) {
    const Snapshot before = t.snapshot();
    const auto refusal = [&](const char* name) {
      return error_of([&] { zc::import_weights(t.optimizer, scratch / name); });
    };
    check_mentions(refusal("names"), {"It lacks 'b'", "The model lacks 'other'"});
    check_mentions(refusal("shape"), {"'b' the shape [2]"});
    check_mentions(refusal("type"), {"'b' as I32"});
    check_mentions(refusal("absent"), {"absent", "No such file"});
    CHECK(differences(t.snapshot(), before) == "");

    const auto result =
        zc::import_weights(t.optimizer, scratch / "names", {.allow_missing = true, .allow_extra = true});
    CHECK(result.missing() == std::vector<std::string>{"b"});
    CHECK(result.extra() == std::vector<std::string>{"other"});
    CHECK(differences(t.snapshot(), before) == "a ");
  });
}

TEST_CASE("one hook renames in both directions, and leaves names out") {
  const Scratch scratch;
  const Net net{{{"a", {2}}, {"b", {1}}}};
  const zc::Rename rename = [](const std::string& name) { return name == "a" ? "model.a" : ""; };
  run({}, net, [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch.path(), {.rename = rename}); });
  run({}, net.starting_at(9), [&](const Trainer& t) {
    const Snapshot before = t.snapshot();
    check_mentions(error_of([&] { zc::import_weights(t.optimizer, scratch.path(), {.allow_missing = true}); }),
                   {"The model lacks 'model.a' ("});
    zc::import_weights(t.optimizer, scratch.path(), {.rename = rename});
    CHECK(t.read("a")[1] == net.initial(t.id("a"), 1));
    CHECK(differences(t.snapshot(), before) == "a ");
  });
}

TEST_CASE("an export that would be wrong is refused, and the earlier file stays") {
  const Scratch scratch;
  write_file(scratch / "w", "earlier");
  run({Kind::bf16, 2}, {{{"a", {2}}, {"b", {1}}}, {}, 70'000}, [&](const Trainer& t) {
    const auto refusal = [&](const zc::ExportOptions& options) {
      return error_of<zc::Error>([&] { zc::export_weights(t.optimizer, scratch / "w", options); });
    };
    check_mentions(refusal({.type = zc::ExportType::f16}), {"' holds 70000", "infinite in f16"});
    check_mentions(refusal({.max_file_bytes = 100}), {".index.json"});
    check_mentions(refusal({.rename = [](const std::string&) { return "same"; }}), {"two parameters", "'same'"});
    check_mentions(refusal({.rename = [&](const std::string& name) { return name + std::to_string(t.rank()); }}),
                   {"ranks disagree", "'a1'"});
  });
  CHECK(names_in(scratch.path()) == std::set<std::string>{"w"});
  CHECK(read_file(scratch / "w") == "earlier");
}

}  // namespace
}  // namespace checkpoint_test
