// One update rule's side on the host, behind an interface.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/binding/policy_bindings.hpp>
#include <zerocore/update/layerwise_rule.hpp>
#include <zerocore/update/matrix_rule.hpp>

namespace zerocore::detail {

class AnyRule {
 public:
  virtual ~AnyRule() = default;
  [[nodiscard]] virtual std::span<const Moment> moments() const = 0;
  /// Copies the settings of one of its groups. A deferred update must not see what the program changes after step().
  virtual void fix_settings(std::size_t group) = 0;
  /// The largest unscaled and clipped gradient under which the moments stay finite, with a group's present settings.
  [[nodiscard]] virtual double largest_gradient(std::size_t group) const = 0;
  /// Only a MatrixRule is asked.
  virtual Matrices transform(std::size_t group, MatrixWork& work, const Matrices& matrices) const = 0;
};

template <class Rule>
class BoundRule final : public AnyRule {
 public:
  /// Gives the present settings of a group that has this rule.
  using Settings = typename Rule::Hyper (*)(const AnyUpdate& update, std::size_t group);

  BoundRule(const Rule& rule, const AnyUpdate* update, Settings settings)
      : rule_(rule), update_(*update), settings_(settings) {}

  [[nodiscard]] std::span<const Moment> moments() const override { return Rule::moments; }

  void fix_settings(std::size_t group) override {
    const typename Rule::Hyper present = settings_(update_, group);
    while (fixed_.size() <= group) fixed_.push_back(present);
    fixed_[group] = present;
  }

  [[nodiscard]] double largest_gradient([[maybe_unused]] std::size_t group) const override {
    if constexpr (requires { double{rule_.largest_gradient(settings_(update_, group))}; })
      return rule_.largest_gradient(settings_(update_, group));
    double largest = 0x1p128;  // A difference of two gradients must be finite, and so must any square of it.
    for (const Moment& moment : Rule::moments) largest = std::min(largest, moment.squared ? 0x1p62 : 0x1p126);
    return largest;
  }

  Matrices transform([[maybe_unused]] std::size_t group, [[maybe_unused]] MatrixWork& work,
                     const Matrices& matrices) const override {
    if constexpr (MatrixRule<Rule>) {
      return rule_.transform(fixed_[group], work, matrices);
    } else {
      return matrices;
    }
  }

  [[nodiscard]] typename Rule::Coefficients prepare(std::size_t group, std::int64_t step) const {
    return rule_.prepare({fixed_[group], step});
  }

  [[nodiscard]] const Rule& rule() const { return rule_; }
  [[nodiscard]] const std::vector<typename Rule::Hyper>& fixed_settings() const { return fixed_; }

 private:
  const Rule& rule_;
  const AnyUpdate& update_;
  Settings settings_;
  std::vector<typename Rule::Hyper> fixed_;  ///< For each group. Those of other rules mean nothing.
};

}  // namespace zerocore::detail
