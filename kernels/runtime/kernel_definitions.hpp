// Defines the templates of kernels.hpp, for the files that instantiate them.
#pragma once

#include <memory>
#include <type_traits>

#include "kernels.hpp"

namespace zerocore::detail::runtime {

template <class Gpu>
std::unique_ptr<GradientKernels> gradient_kernels(Gpu* gpu, Config::Precision precision, Config::Sums sums) {
  std::unique_ptr<GradientKernels> kernels;
  Precisions::visit(precision, [&]<class W>(W) {
    using Weight = typename W::Type;
    if constexpr (W::built || std::is_same_v<Weight, float>) {
      if (sums == Config::Sums::f32) kernels = std::make_unique<BoundGradientKernels<Gpu, Weight, float>>(gpu);
      if (sums != Config::Sums::f32) kernels = std::make_unique<BoundGradientKernels<Gpu, Weight, Weight>>(gpu);
    }
  });
  return kernels;
}

template <class Gpu, Config::Rule R>
std::unique_ptr<StateKernels> state_kernels(Gpu* gpu, const Stored& stored, const AnyRule& bound) {
  std::unique_ptr<StateKernels> kernels;
  Rules::visit(R, [&]<class Chosen>(Chosen) {
    if constexpr (Chosen::value == R) {
      using Rule = typename Chosen::Type;
      with_view(stored, [&]<class View>(View) {
        if constexpr (!is_lossy<typename View::MasterType, typename View::MomentsType> ||
                      is_listed(R, built::lossy_rules)) {
          kernels =
              std::make_unique<BoundStateKernels<Gpu, View, Rule>>(static_cast<const BoundRule<Rule>&>(bound), gpu);
        }
      });
    }
  });
  return kernels;
}

}  // namespace zerocore::detail::runtime
