// The host's kernels and codecs, but for the updates of each rule.
#include "kernel_definitions.hpp"

namespace zerocore::detail {

ZEROCORE_DETAIL_DEFAULT_KERNELS(template);

namespace runtime {

template std::unique_ptr<GradientKernels> gradient_kernels(void*, Config::Precision, Config::Sums);

std::unique_ptr<Codec> codec(const Stored& stored) {
  std::unique_ptr<Codec> result;
  with_view(stored, [&]<class View>(View) { result = std::make_unique<BoundCodec<View>>(); });
  return result;
}

std::unique_ptr<Codec> untrainable_codec(Config::Precision precision) {
  std::unique_ptr<Codec> result;
  Precisions::visit(precision, [&]<class W>(W) {
    result = std::make_unique<BoundCodec<StateView<typename W::Type, WeightsAreMaster, Fp32Moments>>>();
  });
  return result;
}

}  // namespace runtime
}  // namespace zerocore::detail
