#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

TEST_CASE("one file and an indexed set import exactly what was exported") {
  const Scratch scratch;
  const Snapshot start = state_after({3, {.stage = 0}}, varied_model(), [&](const Trainer& t) {
    zc::export_weights(t.optimizer, scratch / "one");
    zc::export_weights(t.optimizer, scratch / "set/", {.max_file_bytes = 3000});
  });
  CHECK(names_in(scratch / "set").contains("model-00003-of-00004.safetensors"));
  for (const char* name : {"one", "set", "set/model.safetensors.index.json"}) {
    const auto from_files = [&](const Trainer& t) { zc::import_weights(t.optimizer, scratch / name); };
    CHECK(differences(state_after({4, {3, 2, 1}}, blank(), from_files), start) == "");
  }
  fs::copy(scratch / "one", scratch / "set/model.safetensors");
  run({}, blank(), [&](const Trainer& t) {
    check_mentions(error_of([&] { zc::import_weights(t.optimizer, scratch / "set"); }), {"holds both"});
  });
}

TEST_CASE("an export of two tied pairs can be loaded under all four names") {
  const Scratch scratch;
  const Description tied{{{.name = "a", .shape = {300}, .aliases = {"tied to a"}},
                          {.name = "bb", .shape = {5}, .aliases = {"tied to bb"}}}};
  const Snapshot saved =
      state_after({2, {.stage = 3}}, tied, [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch.path()); });
  const Description untied{{{"a", {300}}, {"bb", {5}}, {"tied to a", {300}}, {"tied to bb", {5}}}};
  const Snapshot loaded =
      state_after({}, blank(untied), [&](const Trainer& t) { zc::import_weights(t.optimizer, scratch.path()); });
  for (const std::string name : {"a", "bb"}) {
    CHECK(loaded.at(name) == saved.at(name));
    CHECK(loaded.at("tied to " + name) == saved.at(name));
  }
}

TEST_CASE("one name of a tied pair is enough, and two that differ are refused") {
  const Scratch scratch;
  write_file(scratch / "alias", vectors({{"head", {1, 2}}}));
  write_file(scratch / "both", vectors({{"head", {3, 4}}, {"embed", {3, 5}}}));
  run({2}, {{{.name = "embed", .shape = {2}, .aliases = {"head"}}}}, [&](const Trainer& t) {
    CHECK(zc::import_weights(t.optimizer, scratch / "alias").missing().empty());
    check_mentions(error_of([&] { zc::import_weights(t.optimizer, scratch / "both"); }),
                   {"'embed' and 'head'", "ties"});
    CHECK(t.read("embed") == Values{1, 2});
  });
}

TEST_CASE("weights that do not fit are refused by name, or listed where that is allowed") {
  const Scratch scratch;
  write_file(scratch / "names", vectors({{"a", {1, 2}}, {"other", {3}}}));
  write_file(scratch / "shape", vectors({{"a", {1, 2}}, {"b", {3, 4}}}));
  write_file(scratch / "type", safetensors(R"({"b":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}})", "1234"));
  run({2}, {{{"a", {2}}, {"b", {1}}}}, [&](const Trainer& t) {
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
    CHECK(result.missing() == Names{"b"});
    CHECK(result.extra() == Names{"other"});
    CHECK(differences(t.snapshot(), before) == "a ");
  });
}

TEST_CASE("one hook renames in both directions, and leaves names out") {
  const Scratch scratch;
  const Description model{{{"a", {2}}, {"b", {1}}}};
  const zc::Rename rename = [](const std::string& name) { return name == "a" ? "model.a" : ""; };
  run({}, model, [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch.path(), {.rename = rename}); });
  run({}, blank(model), [&](const Trainer& t) {
    const Snapshot before = t.snapshot();
    check_mentions(error_of([&] { zc::import_weights(t.optimizer, scratch.path(), {.allow_missing = true}); }),
                   {"The model lacks 'model.a' ("});
    zc::import_weights(t.optimizer, scratch.path(), {.rename = rename});
    CHECK(t.read("a")[1] == model.initial(t.id("a"), 1));
    CHECK(differences(t.snapshot(), before) == "a ");
  });
}

TEST_CASE("an export that would be wrong is refused, and the earlier file stays") {
  const Scratch scratch;
  write_file(scratch / "w", "earlier");
  run({2}, {{{"a", {2}}, {.name = "b", .shape = {1}, .initial = 70'000}}}, [&](const Trainer& t) {
    const auto refusal = [&](const zc::ExportOptions& options) {
      return error_of<zc::Error>([&] { zc::export_weights(t.optimizer, scratch / "w", options); });
    };
    check_mentions(refusal({.type = zc::ExportType::f16}), {"'b' holds 70000", "infinite in f16"});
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
