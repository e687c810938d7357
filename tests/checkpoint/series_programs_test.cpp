// Random series of saves, background saves, prunes, failures, damage and restarts, by two runs under one root. No
// checkpoint that is whole may go unless enough later ones of its run are whole.
#include <array>
#include <random>

#include "checkpoint/faulty_disk.hpp"
#include "checkpoint/trainer.hpp"
#include "support/runtime_rig.hpp"

namespace checkpoint_test {
namespace {

/// What a save has left. It is whole for as long as its files hold the same bytes.
struct Written {
  std::size_t side;
  float serial;  ///< Which is also its weights' value.
  std::map<fs::path, std::string> files;

  [[nodiscard]] bool is_whole() const {
    return std::ranges::all_of(files, [](const auto& file) { return read_file(file.first) == file.second; });
  }
};

/// An optimizer, and its save in the background if it has one.
struct Side {
  explicit Side(std::size_t index) : description{{{std::to_string(index), {200}}}} {}

  Description description;
  harness::DescribedModel model{description};
  zc::AnyOptimizer optimizer{model, {.options = {.threads = 1}}};
  std::unique_ptr<HeldDisk> held;
  zc::BackgroundSave saving;
  std::function<void()> when_saved;
};

class Series {
 public:
  explicit Series(std::uint32_t seed) : random_(seed) {}
  ~Series() {
    for (const auto& side : sides_) end_background_save(*side);
  }

  void act() {
    const std::size_t side = below(2);
    std::erase_if(written_, [](const auto& entry) { return !entry.second.is_whole(); });
    const std::size_t action = below(12);
    if (action < 4) return save(side);
    if (action < 6) return sides_[side]->held ? end_background_save(*sides_[side]) : begin_background_save(side);
    if (action < 9) return keep_last(side);
    action < 10 ? damage() : restart(side);
  }

  int removed = 0;

 private:
  std::size_t below(std::size_t count) { return random_() % count; }

  /// One in three fails.
  FaultyDisk some_disk() {
    const int call = below(3) == 0 ? static_cast<int>(below(14)) : 1'000'000;
    return {root_.path(), call, below(2) == 0 ? FaultyDisk::Fault::once : FaultyDisk::Fault::death};
  }

  /// The folders of a side's whole checkpoints, by serial.
  [[nodiscard]] std::map<float, fs::path> whole(std::size_t side) const {
    std::map<float, fs::path> found;
    for (const auto& [folder, written] : written_) {
      if (written.side == side && written.is_whole()) found.emplace(written.serial, folder);
    }
    return found;
  }

  fs::path change_weights(std::size_t side) {
    sides_[side]->optimizer.write(zc::ParamId(0), Values(200, ++serial_));
    return root_ / std::to_string(serial_);
  }

  /// A save that reports a failure may have been committed all the same.
  void note_save(std::size_t side, float serial, const fs::path& folder, bool succeeded) {
    const bool replaces = written_.contains(folder);
    if (!fs::exists(folder / ck::index_name) || (replaces && written_.at(folder).is_whole())) {
      CHECK_FALSE(succeeded);
      CHECK(fs::exists(folder / ck::index_name) == replaces);
      return;
    }
    const fs::path state = folder / ck::StateFileId{ck::read_index(ck::real_disk(), folder).stamp, 0}.name();
    written_[folder] = {
        side, serial, {{state, read_file(state)}, {folder / ck::index_name, read_file(folder / ck::index_name)}}};
  }

  void save(std::size_t side) {
    fs::path folder = change_weights(side);
    if (const auto own = whole(side); !own.empty() && below(5) == 0) folder = own.begin()->second;
    FaultyDisk disk = some_disk();
    const std::string error =
        error_of([&] { ck::save(zc::detail::core_of(sides_[side]->optimizer), disk, folder, {}); });
    CHECK((error == no_error || disk.failed()));
    note_save(side, serial_, folder, error == no_error);
  }

  void begin_background_save(std::size_t index) {
    Side& side = *sides_[index];
    const fs::path folder = change_weights(index);
    side.held = std::make_unique<HeldDisk>();
    side.saving =
        zc::BackgroundSave(ck::save_in_background(zc::detail::core_of(side.optimizer), *side.held, folder, {}));
    side.when_saved = [this, index, serial = serial_, folder] { note_save(index, serial, folder, true); };
  }

  static void end_background_save(Side& side) {
    if (!side.held) return;
    side.held->let_go.set_value();
    side.saving.wait();
    side.held.reset();
    side.when_saved();
  }

  void keep_last(std::size_t side) {
    const std::array before{whole(0), whole(1)};
    const std::size_t count = 1 + below(2);
    const bool by_run = below(2) == 0;
    FaultyDisk disk = some_disk();
    const std::string error = error_of([&] {
      prune(by_run ? &sides_[side]->optimizer : nullptr, disk, root_.path(), static_cast<std::int64_t>(count));
    });
    CHECK((error == no_error || disk.failed()));
    for (const std::size_t each : {side, 1 - side}) {
      const auto after = whole(each);
      for (const auto& entry : before[each]) {
        if (after.contains(entry.first)) continue;
        ++removed;
        CHECK(static_cast<std::size_t>(std::distance(after.upper_bound(entry.first), after.end())) >= count);
      }
      if (by_run && each != side) CHECK(after.size() == before[each].size());
    }
    if (!disk.failed()) CHECK(whole(side).size() <= count + 1);  // with the one that was resumed from
  }

  void damage() {
    if (written_.empty()) return;
    const Written& victim = std::next(written_.begin(), static_cast<std::ptrdiff_t>(below(written_.size())))->second;
    const fs::path& file = std::next(victim.files.begin(), static_cast<std::ptrdiff_t>(below(2)))->first;
    std::string bytes = read_file(file);
    const std::size_t at = below(bytes.size()), kind = below(4);
    if (kind == 0) return void(fs::remove(file));
    kind == 1 ? bytes.resize(at) : void(bytes[at] = static_cast<char>(bytes[at] ^ 1 << below(8)));
    write_file(file, bytes);
  }

  void restart(std::size_t side) {
    end_background_save(*sides_[side]);
    const auto own = whole(side);
    if (own.empty()) return;
    sides_[side] = std::make_unique<Side>(side);
    CHECK(zc::load_newest(sides_[side]->optimizer, root_.path()).value().folder == own.rbegin()->second);
    CHECK(sides_[side]->optimizer.read(zc::ParamId(0)) == Values(200, own.rbegin()->first));
  }

  std::mt19937 random_;
  Scratch root_;
  float serial_ = 0;
  std::map<fs::path, Written> written_;
  std::array<std::unique_ptr<Side>, 2> sides_{std::make_unique<Side>(0), std::make_unique<Side>(1)};
};

TEST_CASE("in random series, a checkpoint goes only once later ones of its run are whole, and the newest resumes") {
  int removed = 0;
  for (std::uint32_t seed = 0; seed < 25; ++seed) {
    Series series(seed);
    for (int action = 0; action < 50; ++action) {
      INFO("seed ", seed, ", action ", action);
      series.act();
    }
    removed += series.removed;
  }
  CHECK(removed > 50);
}

}  // namespace
}  // namespace checkpoint_test
