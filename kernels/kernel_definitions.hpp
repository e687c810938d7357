// Defines the templates of kernels.hpp, for the files that instantiate them.
#pragma once

#include <type_traits>

#include <zerocore/runtime/kernels.hpp>

namespace zerocore::detail::runtime {

template <class Gpu>
GradientKernels* gradient_kernels(Composition& owner, Gpu* gpu, Config::Precision precision, Config::Sums sums) {
  GradientKernels* kernels = nullptr;
  Precisions::visit(precision, [&]<class W>(W) {
    using Weight = typename W::Type;
    if constexpr (W::built || std::is_same_v<Weight, float>) {
      if (sums == Config::Sums::f32) kernels = owner.make<BoundGradientKernels<Gpu, Weight, float>>(gpu);
      if (sums != Config::Sums::f32) kernels = owner.make<BoundGradientKernels<Gpu, Weight, Weight>>(gpu);
    }
  });
  return kernels;
}

template <class Gpu, Config::Rule R>
StateKernels* state_kernels(Composition& owner, Gpu* gpu, const Stored& stored, const AnyRule& bound) {
  StateKernels* kernels = nullptr;
  Rules::visit(R, [&]<class Chosen>(Chosen) {
    if constexpr (Chosen::value == R) {
      using Rule = typename Chosen::Type;
      with_view(stored, [&]<class View>(View) {
        if constexpr (!is_lossy<typename View::MasterType, typename View::MomentsType> ||
                      is_listed(R, runtime::built.lossy_rules))
          kernels = owner.make<BoundStateKernels<Gpu, View, Rule>>(static_cast<const BoundRule<Rule>&>(bound), gpu);
      });
    }
  });
  return kernels;
}

}  // namespace zerocore::detail::runtime
