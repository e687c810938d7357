// The host kernels of `Policies<>`, for zerocore::core.
#include <zerocore/binding/default_kernels.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_DEFAULT_KERNELS(template);

}  // namespace zerocore::detail
