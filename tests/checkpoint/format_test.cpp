#include <sys/resource.h>
#include <sys/stat.h>

#include <cmath>
#include <limits>
#include <random>

#include <zerocore/checkpoint/index.hpp>
#include <zerocore/checkpoint/state_file.hpp>
#include <zerocore/checkpoint/weight_files.hpp>

#include "checkpoint/faulty_disk.hpp"
#include "checkpoint/files.hpp"

namespace checkpoint_test {
namespace {

std::string refusal_of_file(std::string_view contents) {
  const Scratch scratch;
  write_file(scratch / "w.safetensors", contents);
  std::string message = error_of([&] { ck::WeightFiles(ck::real_disk(), scratch / "w.safetensors"); });
  check_mentions(message, {"w.safetensors"});
  return message;
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

TEST_CASE("a safetensors file that breaks the format is refused, with the reason") {
  const std::string eight(8, 'x');
  const auto with = [&](const std::string& entries) { return safetensors("{" + entries + "}", eight); };
  const std::pair<std::string, std::string> cases[] = {
      {"", "truncated"},
      {safetensors("{}").substr(0, 9), "ends inside its header"},
      {"version https://git-lfs.github.com/spec/v1", "not a safetensors file"},
      {safetensors("[]"), "not a JSON object"},
      {safetensors("{\"\xff\":1}"), "JSON is invalid"},
      {with(entry("a", "[3]", "[0,12]")), "truncated"},
      {with(entry("a", "[1]", "[0,4]")), "8 bytes of data"},
      {with(entry("a", "[1]", "[4,8]")), "gap or an overlap"},
      {with(entry("a", "[2]", "[0,8]") + "," + entry("b", "[1]", "[4,8]")), "gap or an overlap before 'b'"},
      {with(entry("a", "[1]", "[0,4]") + "," + entry("a", "[1]", "[4,8]")), "'a' twice"},
      {with(entry("a", "[1]", "[0,8]")), "does not fit"},
      {with(entry("a", "[2]", "[8,0]")), "data_offsets"},
      {with(entry("a", "[-2,-1]", "[0,8]")), "whole one"},
      {with(entry("a", "[2.5]", "[0,8]")), "whole one"},
      {with(entry("a", "[4611686018427387906]", "[0,8]")), "overflows"},
      {with(R"("a":{"shape":[2],"data_offsets":[0,8]})"), "dtype"},
      {safetensors(R"({"__metadata__":{"a":1}})"), "__metadata__"},
  };
  for (const auto& [contents, reason] : cases) check_mentions(refusal_of_file(contents), {reason});
}

TEST_CASE("a header past a limit is refused as soon as the limit is reached") {
  std::string too_long = safetensors("");
  const std::uint64_t length = 100'000'001;
  std::memcpy(too_long.data(), &length, sizeof length);
  check_mentions(refusal_of_file(too_long), {"100000001", "at most 100000000"});

  // Neither text is closed, so a reader that went on to the end would report invalid JSON.
  check_mentions(refusal_of_file(safetensors(std::string(100'000, '['))), {"more than 16 deep"});
  std::string many = "[";
  for (int i = 0; i <= 1'000'000; ++i) many += "0,";
  check_mentions(refusal_of_file(safetensors(many)), {"more than 1000000 tensors"});
}

TEST_CASE("scalars, empty tensors, unknown types and any order of entries are read") {
  const Scratch scratch;
  write_file(scratch / "w",
             safetensors("{" + entry("a", "[]", "[3,7]") + "," + entry("b", "[4611686018427387906,4,0]", "[3,3]") +
                             R"(,"c":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]},"__metadata__":null})",
                         "cccaaaa"));
  ck::WeightFiles files(ck::real_disk(), scratch / "w");
  CHECK(files.entries().size() == 3);
  std::string a(4, ' ');
  files.read(files.entries().at("a"), 0, std::as_writable_bytes(std::span(a)));
  CHECK(a == "aaaa");
}

TEST_CASE("a pipe or a folder in a file's place is an error, not a wait") {
  const Scratch scratch;
  REQUIRE(::mkfifo((scratch / "pipe").c_str(), 0600) == 0);
  fs::create_directory(scratch / "model.safetensors");
  for (const fs::path& path : {scratch / "pipe", scratch.path()}) {
    check_mentions(error_of([&] { ck::WeightFiles(ck::real_disk(), path); }), {"not a regular file"});
  }
}

TEST_CASE("a file name in an index cannot lead outside its folder") {
  const Scratch scratch;
  fs::create_directory(scratch / "model");
  write_file(scratch / "outside", safetensors("{" + entry("a", "[]", "[0,4]") + "}", "aaaa"));
  for (const std::string& name : {std::string("../outside"), (scratch / "outside").string(), std::string(".."),
                                  std::string(), std::string(R"(..\\outside)"), std::string(R"(a\u0000b)")}) {
    write_file(scratch / "model/model.safetensors.index.json", R"({"weight_map":{"a":")" + name + R"("}})");
    check_mentions(error_of([&] { ck::WeightFiles(ck::real_disk(), scratch / "model"); }), {"not a plain file name"});
  }
}

TEST_CASE("an index with a byte order mark, and files that are links as in a download cache, are read") {
  const Scratch scratch;
  fs::create_directory(scratch / "model");
  write_file(scratch / "blob", safetensors("{" + entry("a", "[]", "[0,4]") + "}", "aaaa"));
  fs::create_symlink("../blob", scratch / "model/part");
  write_file(scratch / "model/model.safetensors.index.json", "\xEF\xBB\xBF{\r\n\"weight_map\": {\"a\": \"part\"}}\r\n");
  CHECK(ck::WeightFiles(ck::real_disk(), scratch / "model").entries().contains("a"));

  write_file(scratch / "model/model.safetensors.index.json", R"({"weight_map": {"b": "part"}})");
  check_mentions(error_of([&] { ck::WeightFiles(ck::real_disk(), scratch / "model"); }), {"part", "lacks 'b'"});
}

std::string random_bytes(std::mt19937& random, std::int64_t count) {
  std::string bytes(static_cast<std::size_t>(count), '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

/// Tensor i is named "i", and the bytes arrive in portions of random sizes.
void write_state(const fs::path& folder, ck::StateFileId id, const std::vector<std::string>& tensors) {
  ck::Header header(id.metadata());
  std::string all;
  for (const std::string& tensor : tensors) {
    header.add(std::to_string(header.tensors().size()), "U8", {std::ssize(tensor)});
    all += tensor;
  }
  FaultyDisk without_syncing(folder, std::numeric_limits<int>::max(), FaultyDisk::Fault::once);
  ck::StateWriter writer(without_syncing, folder, id, header);
  std::mt19937 random(7);
  for (std::size_t at = 0, count = 0; at < all.size(); at += count) {
    count = random() % (random() % 2 == 0 ? 100 : 200'000);
    writer.append(ck::text_bytes(std::string_view(all).substr(at, count)));
  }
  writer.finish();
  CHECK(static_cast<std::int64_t>(fs::file_size(folder / id.name())) == writer.file_bytes());
}

std::string read_state(ck::StateReader& reader, std::int64_t rank, std::size_t tensor, std::size_t at,
                       std::size_t count) {
  std::string bytes(count, '\0');
  reader.read(rank, reader.tensor(rank, std::to_string(tensor)), static_cast<std::int64_t>(at),
              std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

TEST_CASE("any range of a state file reads back as it was written") {
  std::mt19937 random(1);
  std::vector<std::string> tensors;
  for (const int size : {0, 1, 65535, 0, 65536, 65537, 300'000, 5, 0}) tensors.push_back(random_bytes(random, size));
  const Scratch scratch;
  write_state(scratch.path(), {5, 0}, tensors);

  ck::StateReader reader(ck::real_disk(), scratch.path(), 5);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    CHECK(read_state(reader, 0, i, 0, tensors[i].size()) == tensors[i]);
    for (int trial = 0; trial < 20; ++trial) {
      const std::size_t at = random() % (tensors[i].size() + 1);
      const std::size_t count = random() % (tensors[i].size() - at + 1);
      CHECK(read_state(reader, 0, i, at, count) == tensors[i].substr(at, count));
    }
  }
}

TEST_CASE("a change to any byte of a state file is noticed") {
  const Scratch scratch;
  write_state(scratch.path(), {5, 0}, {"first", "second"});
  const fs::path path = scratch / "state-5-0.safetensors";
  const std::string sound = read_file(path);
  for (std::size_t at = 0; at < sound.size(); ++at) {
    std::string damaged = sound;
    damaged[at] ^= 1;
    write_file(path, damaged);
    ck::StateReader reader(ck::real_disk(), scratch.path(), 5);
    check_mentions(error_of([&] { return read_state(reader, 0, 0, 0, 5) + read_state(reader, 0, 1, 0, 6); }),
                   {"state-5-0.safetensors"});
  }
}

TEST_CASE("a sound state file of another rank or another save is not taken for the right one") {
  const Scratch scratch;
  for (const ck::StateFileId other : {ck::StateFileId{5, 1}, ck::StateFileId{4, 0}}) {
    write_state(scratch.path(), other, {"data"});
    fs::rename(scratch / other.name(), scratch / "state-5-0.safetensors");
    ck::StateReader reader(ck::real_disk(), scratch.path(), 5);
    check_mentions(error_of([&] { reader.tensor(0, "0"); }), {"belongs to another"});
  }
}

TEST_CASE("one rank reads more files than it may have open") {
  const Scratch scratch;
  for (int rank = 0; rank < 120; ++rank) write_state(scratch.path(), {5, rank}, {std::to_string(1000 + rank)});
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const rlimit low{100, usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &low) == 0);
  ck::StateReader reader(ck::real_disk(), scratch.path(), 5);
  for (int i = 0; i < 240; ++i)
    CHECK_NOTHROW(CHECK(read_state(reader, i % 120, 0, 0, 4) == std::to_string(1000 + i % 120)));
  ::setrlimit(RLIMIT_NOFILE, &usual);
}

ck::Index small_index() {
  ck::Index index;
  index.stamp = 5;
  index.lineage = {{4, 5}};
  index.file_bytes = {100, 100};
  index.parameters.push_back({.name = "w", .shape = {3}, .steps = 7, .runs = {{0, 1, 1, 2}, {1, 1, 1, 1}}});
  return index;
}

TEST_CASE("settings keep their type and every bit in the index") {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  ck::Index index = small_index();
  ck::Scalars& scalars = index.groups.emplace_back(ck::Scalars{{"flag", true},
                                                               {"whole", 1.0},
                                                               {"tiny", 5e-324},
                                                               {"low", -infinity},
                                                               {"high", infinity},
                                                               {"least", std::numeric_limits<std::int64_t>::min()},
                                                               {"most", std::numeric_limits<std::int64_t>::max()}});
  index.rules.emplace_back();
  std::mt19937_64 random(2);
  for (int i = 0; i < 1000; ++i) scalars[std::to_string(i)] = std::bit_cast<double>(random() & ~(1ULL << 52));
  index.policies["odd"] = {{"zero", -0.0}, {"nan", std::nan("")}};

  const ck::Index read = ck::decode_index("index", ck::encode_index("index", index));
  CHECK(read.groups == index.groups);
  CHECK(std::signbit(std::get<double>(read.policies.at("odd").at("zero"))));
  CHECK(std::isnan(std::get<double>(read.policies.at("odd").at("nan"))));
}

TEST_CASE("a change to any byte of the index is noticed") {
  const std::string sound = ck::encode_index("index", small_index());
  for (std::size_t at = 0; at < sound.size(); ++at) {
    std::string damaged = sound;
    damaged[at] ^= 1;
    check_mentions(error_of([&] { ck::decode_index("the-index", damaged); }), {"the-index"});
  }
}

TEST_CASE("runs that miss elements, overrun them or name no file are refused") {
  const std::vector<ck::Run> cases[] = {{{0, 1, 1, 2}}, {{0, 1, 2, 2}}, {{0, 1, 3, 1}},
                                        {{0, 0, 3, 1}}, {{2, 1, 1, 3}}, {{0, 1, 1, 3}, {1, 1, 0, 9}}};
  for (const auto& runs : cases) {
    ck::Index index = small_index();
    index.parameters[0].runs = runs;
    check_mentions(error_of([&] { ck::decode_index("index", ck::encode_index("index", index)); }), {"'w'", "run"});
  }
}

TEST_CASE("equal slices of many ranks take one run") {
  ck::SavedParameter parameter;
  for (std::int64_t rank = 0; rank < 10'000; ++rank) parameter.add_slice(8 * rank, rank == 0 ? 3 : 64);
  REQUIRE(parameter.runs.size() == 2);
  CHECK(parameter.runs[1].ranks == 9999);
  CHECK(parameter.runs[1].stride == 8);
}

}  // namespace
}  // namespace checkpoint_test
