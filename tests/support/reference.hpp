#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "support/description.hpp"

namespace harness {

/// The nearest value of a format, by arithmetic on doubles.
float round_to(Format format, double value, bool ties_away = false);

/// A plain, unsharded optimizer that stands for all ranks at once. It shares no arithmetic with the library.
///
/// It sums gradients exactly. To compare it with 16-bit sums, give gradients whose sums need no rounding.
class Reference {
 public:
  struct Settings {
    int ranks = 1;
    std::vector<Group> groups{};
    std::optional<double> max_grad_norm{};
    Scaling scaling{};
    std::int64_t skip_limit = 10;
  };

  enum class Ending { apply, veto, discard };

  struct Step {
    std::string_view outcome;  ///< "applied", "overflowed", "vetoed" or "discarded".
    float loss_scale = 1;
    double grad_norm = 0;
    Indices non_finite{};
    Indices without_gradient{};
    bool stalled = false;
  };

  Reference(Description model, Arithmetic arithmetic, Settings settings);

  /// Any rank's committed gradient, still scaled.
  void give(std::size_t param, std::span<const float> gradient, int part = 0);
  Step step(Ending ending = Ending::apply, double gradient_factor = 1);

  void write(std::size_t param, std::span<const float> values);
  void set_frozen(std::size_t param, bool frozen) { params_[param].frozen = frozen; }
  Group& group(std::size_t index) { return settings_.groups[index]; }

  [[nodiscard]] const Values& master(std::size_t param) const { return params_[param].master; }
  /// How much further from each master a correct optimizer may be, because Lion's sign or a stochastic rounding was
  /// within rounding error of a tie. For most elements, and under other rules and storages for all, it is 0.
  [[nodiscard]] const Values& doubt(std::size_t param) const { return params_[param].doubt; }
  /// What the model would see of this parameter, if its master were `master`.
  [[nodiscard]] float weight_for(std::size_t param, double master) const;
  [[nodiscard]] std::int64_t step_count(std::size_t param) const { return params_[param].steps; }
  [[nodiscard]] float loss_scale() const { return static_cast<float>(scale_); }

 private:
  struct Param {
    Values master;
    Values first_moment;
    Values second_moment;
    Values doubt;
    std::vector<bool> tied;  ///< Its 8-bit moments may have other codes.
    std::optional<std::vector<double>> sum{};
    std::int64_t steps = 0;
    bool frozen = false;
  };

  [[nodiscard]] int master_digits(const Tensor& tensor) const {
    return tensor.keep_fp32 ? 24 : arithmetic_.master_digits;
  }
  Step measure(double unscale);
  void update(Param& param, const Group& group, double factor) const;
  void adjust_scale(bool overflowed);

  Description model_;
  Arithmetic arithmetic_;
  Settings settings_;
  std::vector<Param> params_;
  double scale_;
  std::int64_t clean_steps_ = 0;
  std::int64_t overflows_ = 0;
  std::int64_t futile_skips_ = 0;
};

}  // namespace harness
