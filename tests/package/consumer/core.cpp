// It gets its include path, its language standard and OpenMP from the target alone.
#include <iostream>
#include <zerocore/scaler/static_scale.hpp>
#include <zerocore/version.hpp>

int main() {
#if defined(_OPENMP)
  std::cout << "threaded ";
#endif
  std::cout << ZEROCORE_VERSION_MAJOR << '.' << ZEROCORE_VERSION_MINOR << '.' << ZEROCORE_VERSION_PATCH << '\n';
  return zerocore::StaticScale(2).scale() == 2 ? 0 : 1;
}
