#include <cstdlib>
#include <random>

#include "checkpoint/trainer.hpp"

// Feeds `load` and `import_weights` mutated files. Checksums are mended after the mutation, as an attacker would mend
// them, so that it reaches the code behind them. ZEROCORE_FUZZ_RUNS sets how many; it is most telling under ASan.

namespace checkpoint_test {
namespace {

class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }

  /// Changes one value of a JSON text, and now and then a few of its bytes.
  std::string mutate(const std::string& text) {
    ck::Json json = ck::Json::parse(text);
    std::vector<ck::Json*> values;
    collect(json, values);
    ck::Json& value = *values[below(values.size())];
    switch (below(5)) {
      case 0:
        value = ck::Json(*values[below(values.size())]);
        break;
      case 1:
        if (value.is_structured() && !value.empty()) value.erase(std::next(value.begin(), index_in(value)));
        break;
      case 2:
        value =
            value.is_number_integer() ? ck::Json(value.get<std::int64_t>() + 1 - 2 * index_in({0, 1})) : odd_value();
        break;
      default:
        value = odd_value();
    }
    std::string result = json.dump();
    while (below(6) == 0) result.replace(below(result.size()), below(3), 1 + below(2), static_cast<char>(random_()));
    return result;
  }

 private:
  static void collect(ck::Json& json, std::vector<ck::Json*>& values) {
    values.push_back(&json);
    if (!json.is_structured()) return;
    for (ck::Json& member : json) collect(member, values);
  }

  std::int64_t index_in(const ck::Json& list) { return static_cast<std::int64_t>(below(list.size())); }

  ck::Json odd_value() {
    static const ck::Json odd = ck::Json::parse(R"([0, 1, 2, 128, -1, 0.5, 1e308, 2147483648, 4611686018427387904,
        9223372036854775807, 18446744073709551615, null, true, false, "", "..", "nan", "F16", "U8", "U64", "I4", [], {}])");
    return odd[below(odd.size())];
  }

  std::mt19937_64 random_;
};

std::string mutate_index(Mutator& mutator, const std::string& index) {
  const std::string rest = mutator.mutate("{" + index.substr(ck::index_opening("").size())).substr(1);
  return ck::index_opening(rest) + rest;
}

std::string mutate_tensors(Mutator& mutator, const std::string& file, bool with_seal) {
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  std::string header = mutator.mutate(file.substr(8, length));
  header.resize(std::max<std::size_t>(header.size(), length), ' ');  // so that the index mostly has its size right
  std::string result = safetensors(header, file.substr(8 + length));
  if (with_seal) {
    const std::size_t count = ck::Json::parse(file.substr(8, length))["checksums"]["shape"][0];
    std::vector<std::uint64_t> blocks(count - 1);
    std::memcpy(blocks.data(), &file[file.size() - 8 * count], 8 * blocks.size());
    const std::uint64_t seal = ck::seal(safetensors(header), blocks);
    std::memcpy(&result[result.size() - 8], &seal, 8);
  }
  if (mutator.below(20) == 0) result.resize(mutator.below(result.size()));
  return result;
}

TEST_CASE("a mutated file is loaded, or is refused with a CheckpointError and changes nothing") {
  const char* wanted = std::getenv("ZEROCORE_FUZZ_RUNS");
  const std::uint64_t runs = wanted == nullptr ? 1000 : std::stoull(wanted);
  const Scratch scratch;
  run({2}, varied_model(), [&](const Trainer& t) {
    t.train(1, 2);
    t.save(scratch.path());
    zc::export_weights(t.optimizer, scratch.path(), {.type = zc::ExportType::f16, .max_file_bytes = 2500});
  });
  const fs::path files[] = {scratch / ck::index_name, state_file(scratch.path(), 1),
                            scratch / "model.safetensors.index.json", scratch / "model-00002-of-00003.safetensors"};
  std::uint64_t refused = 0;
  run({}, blank(), [&](const Trainer& t) {
    Snapshot before = t.snapshot();
    for (std::uint64_t seed = 0; seed < runs; ++seed) {
      INFO("seed ", seed);
      Mutator mutator(seed);
      const std::size_t kind = seed % 4;
      const std::string sound = read_file(files[kind]);
      REQUIRE_FALSE(sound.empty());
      write_file(files[kind], kind == 0   ? mutate_index(mutator, sound)
                              : kind == 2 ? mutator.mutate(sound)
                                          : mutate_tensors(mutator, sound, kind == 1));
      const bool lenient = mutator.below(2) == 0;
      const std::string error = error_of([&] {
        kind < 2 ? void(zc::load(t.optimizer, scratch.path(), {lenient, lenient}))
                 : void(zc::import_weights(t.optimizer, scratch.path(), {lenient, lenient}));
      });
      write_file(files[kind], sound);
      Snapshot after = t.snapshot();
      if (error != no_error) {
        ++refused;
        check_mentions(error, {scratch.path().filename()});
        CHECK(differences(after, before) == "");
      }
      before = std::move(after);
    }
  });
  CHECK(refused > runs / 2);
  CHECK(refused < runs * 9 / 10);
}

}  // namespace
}  // namespace checkpoint_test
