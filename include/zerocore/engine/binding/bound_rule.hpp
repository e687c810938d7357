// One update rule's side on the host, behind an interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <utility>

#include <zerocore/engine/binding/policy_bindings.hpp>
#include <zerocore/update/layerwise_rule.hpp>
#include <zerocore/update/matrix_rule.hpp>

namespace zerocore::detail {

class AnyRule {
 public:
  virtual ~AnyRule() = default;
  [[nodiscard]] virtual std::span<const Moment> moments() const = 0;
  /// Copies the settings of one of its groups. A deferred update must not see what the program changes after step().
  virtual void fix_settings(std::size_t group) = 0;
  /// Only a MatrixRule is asked.
  virtual Matrices transform(std::size_t group, MatrixWork& work, const Matrices& matrices) const = 0;
};

template <class Rule>
class BoundRule final : public AnyRule {
 public:
  /// Gives the present settings of a group that has this rule.
  using Settings = std::function<typename Rule::Hyper(std::size_t group)>;

  BoundRule(const Rule& rule, Settings settings) : rule_(rule), settings_(std::move(settings)) {}

  [[nodiscard]] std::span<const Moment> moments() const override { return Rule::moments; }

  void fix_settings(std::size_t group) override { fixed_.insert_or_assign(group, settings_(group)); }

  Matrices transform([[maybe_unused]] std::size_t group, [[maybe_unused]] MatrixWork& work,
                     const Matrices& matrices) const override {
    if constexpr (MatrixRule<Rule>) {
      return rule_.transform(fixed_.at(group), work, matrices);
    } else {
      return matrices;
    }
  }

  [[nodiscard]] typename Rule::Coefficients prepare(std::size_t group, std::int64_t step) const {
    return rule_.prepare({fixed_.at(group), step});
  }

  [[nodiscard]] const Rule& rule() const { return rule_; }

 private:
  const Rule& rule_;
  Settings settings_;
  std::map<std::size_t, typename Rule::Hyper> fixed_;
};

}  // namespace zerocore::detail
