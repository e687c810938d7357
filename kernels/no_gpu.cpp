#include <zerocore/errors.hpp>

namespace zerocore {
struct Config;
}

namespace zerocore::detail::runtime {

struct Given;

void add_gpu(Given&, const Config&) {
  throw UsageError(
      "the device 'cuda' was not built into zerocore::runtime: turn on the CMake option ZEROCORE_RUNTIME_CUDA");
}

}  // namespace zerocore::detail::runtime
