#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/errors.hpp>
#include <zerocore/model/ids.hpp>
#include <zerocore/model/numbering.hpp>
#include <zerocore/model/tensor_part.hpp>

namespace zerocore {

/// `count` row-major matrices, end to end.
struct MatrixShape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t count = 1;
};

/// Describes one parameter.
struct ParamSpec {
  std::string name{};
  std::vector<std::int64_t> shape{};  ///< Of the whole tensor. Empty for a scalar.
  int group = 0;                      ///< An index into Options::groups.
  bool trainable = true;              ///< If false, it is frozen for good, and has no master or moments.
  bool keep_fp32 = false;             ///< If true, its weights and gradients are float in every precision.
  /// For a rule such as Muon: the matrices that its elements make up, in order. One of two dimensions needs none.
  std::vector<MatrixShape> matrices{};
  TensorPart part{};  ///< By default, all of it.
  /// It is whole on each tensor-parallel rank, and their gradients are added instead of averaged, as for a norm over
  /// each attention head. Their number is that of its unit's cut parameters, unless `part.parts` gives it.
  bool sum_over_parts = false;
  /// Its `matrices` lie side by side, as Q, K and V do in GPT-2's `[d, 3 d]`. Each then has all of its rows.
  bool along_columns = false;
};

/// For a unit that is an expert, or belongs to a pipeline's stage.
struct UnitOptions {
  /// Its owners: the ranks that hold it. By default, all.
  std::optional<std::vector<int>> ranks{};
  /// At 1, its owners never wait for each other before the step, which suits a weight that is tied between two stages.
  int max_stage = 3;
};

/// The list of a model's parameters, by unit. A call that throws leaves it unchanged.
class Manifest {
 public:
  /// The most elements that a model may have. It keeps every count of bytes within 64 bits.
  static constexpr std::int64_t max_elements = std::int64_t{1} << 56;

  Manifest();
  Manifest(const Manifest&);
  Manifest(Manifest&&) noexcept;
  Manifest& operator=(const Manifest&);
  Manifest& operator=(Manifest&&) noexcept;
  ~Manifest();

  UnitId add_unit(std::string name, UnitOptions options = {});
  ParamId add(UnitId unit, ParamSpec spec);

  /// Gives a parameter one more name, as tied weights have. It stays one parameter, of one unit.
  void alias(std::string name, ParamId param);

  /// Makes the optimizer ask rank 0 alone for the first values, and send them to the other ranks. It is for a model
  /// that only rank 0 has loaded. It takes time in proportion to the whole model, and not to a shard.
  void initialize_on_rank_0() { on_rank_0_ = true; }
  [[nodiscard]] bool initializes_on_rank_0() const { return on_rank_0_; }

  /// The same where rank 0 does not have the whole model: it asks the lowest rank that holds each parameter or part.
  void initialize_on_first_holders() { on_first_holders_ = true; }
  [[nodiscard]] bool initializes_on_first_holders() const { return on_first_holders_; }

  /// Says that the units' owners form a pipeline of this many stages, of which only the last has a loss. The gradient
  /// is then the mean over the pipelines, and not over the ranks. 1 says that units on some ranks only are experts.
  void set_pipeline_stages(int stages);
  [[nodiscard]] std::optional<int> pipeline_stages() const { return pipeline_stages_; }

  [[nodiscard]] std::size_t unit_count() const { return units_.size(); }
  [[nodiscard]] std::size_t parameter_count() const { return params_.size(); }
  /// Of the whole model, on whichever ranks.
  [[nodiscard]] std::int64_t element_count() const { return elements_; }

  [[nodiscard]] const std::string& name(UnitId unit) const { return units_[checked(unit)].name; }
  [[nodiscard]] std::span<const ParamId> parameters(UnitId unit) const { return units_[checked(unit)].params; }
  /// In order. It is empty for a unit that lives on all ranks.
  [[nodiscard]] std::span<const int> owners(UnitId unit) const { return owner_lists_[units_[checked(unit)].owners]; }
  [[nodiscard]] bool lives_on(UnitId unit, int rank) const;
  [[nodiscard]] int max_stage(UnitId unit) const { return units_[checked(unit)].max_stage; }

  [[nodiscard]] const ParamSpec& spec(ParamId param) const { return params_[checked(param)].spec; }
  [[nodiscard]] const std::string& name(ParamId param) const { return spec(param).name; }
  /// The elements of a view: of one part, if the parameter has several.
  [[nodiscard]] std::int64_t size(ParamId param) const { return params_[checked(param)].size; }
  [[nodiscard]] std::int64_t whole_size(ParamId param) const { return size(param) * spec(param).part.parts; }
  [[nodiscard]] UnitId unit(ParamId param) const { return params_[checked(param)].unit; }
  [[nodiscard]] std::span<const std::string> aliases(ParamId param) const { return params_[checked(param)].aliases; }

  /// The parameter that has this name or alias.
  [[nodiscard]] std::optional<ParamId> find(std::string_view name) const;

  // For the engine.

  /// Units with the same owners have the same number.
  friend std::size_t owner_list(const Manifest& manifest, UnitId unit) { return manifest.units_[unit.index()].owners; }
  /// So have parameters that the same ranks hold: those with the same owners, number of parts, and grouping.
  friend std::size_t holders_of(const Manifest& manifest, ParamId param) {
    return manifest.params_[param.index()].holders;
  }
  /// The `part.parts` that a parameter with `sum_over_parts` was declared with.
  friend int declared_summed_parts(const Manifest& manifest, ParamId param) {
    return manifest.params_[param.index()].summed_parts;
  }
  friend const detail::Interleaving& interleaving(const Manifest& manifest, ParamId param) {
    return manifest.params_[param.index()].cut;
  }

 private:
  struct Unit {
    std::string name;
    std::vector<ParamId> params;
    std::size_t owners;
    int max_stage;
  };

  struct Param {
    ParamSpec spec;
    UnitId unit;
    std::int64_t size;
    std::vector<std::string> aliases;
    detail::Interleaving cut;
    std::size_t holders;
    int summed_parts;
  };

  [[nodiscard]] std::size_t checked(UnitId unit) const {
    if (unit.index() >= units_.size())
      detail::fail<UsageError>("unknown unit: use a UnitId that this model's add_unit gave");
    return unit.index();
  }

  [[nodiscard]] std::size_t checked(ParamId param) const {
    if (param.index() >= params_.size())
      detail::fail<UsageError>("unknown parameter: use a ParamId that this model's add gave");
    return param.index();
  }

  void require_new(const std::string& name) const;

  std::vector<Unit> units_;
  std::vector<Param> params_;
  std::vector<std::vector<int>> owner_lists_;  ///< The first is empty.
  detail::Numbering unit_names_;
  detail::Numbering names_;  ///< To the parameter's index.
  detail::Numbering list_numbers_;
  detail::Numbering holder_numbers_;
  std::int64_t elements_ = 0;
  bool on_rank_0_ = false;
  bool on_first_holders_ = false;
  std::optional<int> pipeline_stages_;
};

namespace detail {

/// The first few names of a list, for a message.
ZEROCORE_DETAIL_CORE std::string list_names(const Manifest& manifest, std::span<const ParamId> params,
                                            std::size_t most = 8);

}  // namespace detail
}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/model/manifest.ipp>
#endif
