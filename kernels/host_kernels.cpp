// The host's kernels and codecs, but for the updates of each rule.
#include "kernel_definitions.hpp"

namespace zerocore::detail::runtime {

template GradientKernels* gradient_kernels(Composition&, void*, Config::Precision, Config::Sums);

Codec* codec(Composition& owner, const Stored& stored) {
  Codec* result = nullptr;
  with_view(stored, [&]<class View>(View) { result = owner.make<BoundCodec<View>>(); });
  return result;
}

Codec* untrainable_codec(Composition& owner, Config::Precision precision) {
  Codec* result = nullptr;
  Precisions::visit(precision, [&]<class W>(W) {
    result = owner.make<BoundCodec<StateView<typename W::Type, WeightsAreMaster, Fp32Moments>>>();
  });
  return result;
}

}  // namespace zerocore::detail::runtime
