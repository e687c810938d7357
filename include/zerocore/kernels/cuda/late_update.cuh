#pragma once

#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/kernels/cuda/launcher.cuh>

namespace zerocore::detail::gpu {

/// Its tables are written to pinned memory by a host function, and uploaded after it in the same stream.
template <class Update, class Rule>
class BoundLateUpdate final : public LateUpdate {
 public:
  BoundLateUpdate(Launcher& launcher, int device, const BoundRule<Rule>& rule, std::span<const Task<Update>> tasks)
      : launcher_(launcher), device_(device), rule_(rule), grids_(Launcher::divide<RunTiles<Update>>(tasks)) {
    for (const Task<Update>& task : tasks) sizes_.push_back(task.row.size);
  }

  [[nodiscard]] std::shared_ptr<const void> copy_settings() const override {
    return std::make_shared<Groups>(rule_.fixed_settings());
  }

  void reserve() override {
    const OnDevice current(device_);
    for (const Grid<Update>& grid : grids_) tables_.push_back(launcher_.take_lasting(grid.bytes()));
  }

  void launch() override {
    const OnDevice current(device_);
    for (std::size_t i = 0; i < grids_.size(); ++i) launcher_.run_from(tables_[i], grids_[i]);
  }

  void prepare(std::span<const UpdateRow> rows, const void* settings) override {
    const Groups& groups = *static_cast<const Groups*>(settings);
    for_each_task([&](Task<Update>& task, std::size_t i) {
      task.row.counter = rows[i].counter;
      std::construct_at(&task.row.coefficients, rule_.rule().prepare({groups[to_size(rows[i].group)], rows[i].step}));
    });
  }

  void publish(FunctionRef<std::optional<double>(std::size_t)> factor_of) override {
    for_each_task([&](Task<Update>& task, std::size_t i) {
      const std::optional<double> factor = factor_of(i);
      task.row.size = factor ? sizes_[i] : 0;
      task.kernel.multiplier = Multiplier::of(factor.value_or(0));
    });
    for (std::size_t i = 0; i < grids_.size(); ++i)
      std::memcpy(tables_[i], grids_[i].entries.data(), grids_[i].bytes());
  }

 private:
  using Groups = std::vector<typename Rule::Hyper>;

  template <class Visit>
  void for_each_task(const Visit& visit) {
    std::size_t count = 0;
    for (Grid<Update>& grid : grids_) {
      for (Entry<Update>& entry : grid.entries) visit(entry.task, count++);
    }
  }

  Launcher& launcher_;
  int device_;
  const BoundRule<Rule>& rule_;
  std::vector<Grid<Update>> grids_;
  std::vector<std::int64_t> sizes_;
  std::vector<std::byte*> tables_;
};

}  // namespace zerocore::detail::gpu
