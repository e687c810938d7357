#include <cstdlib>
#include <map>

#include "engine/programs/program.hpp"
#include "support/doctest.hpp"

namespace harness::programs {
namespace {

std::uint64_t from_environment(const char* name, std::uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoull(value) : otherwise;
}

// To repeat one program: ZEROCORE_FIRST_SEED=17 ZEROCORE_PROGRAMS=1 engine_test -tc='random programs*'
TEST_CASE("random programs give the reference's weights and results on every rank") {
  const std::uint64_t first = from_environment("ZEROCORE_FIRST_SEED", 0);
  const std::uint64_t count = from_environment("ZEROCORE_PROGRAMS", 400);
  std::map<std::string, int> endings;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const Composition& composition = compositions()[seed % compositions().size()];
    const Program program = draw(seed);
    try {
      for (const std::string& ending : perform(program, composition)) ++endings[ending];
    } catch (const std::exception& error) {
      FAIL("seed ", seed, " with ", composition.name, ": ", std::string(error.what()), "\n", zc::detail::text(program));
    }
  }
  if (count < 200) return;
  for (const std::string ending : {"applied", "overflowed", "vetoed", "discarded", "stalled", "refused"}) {
    CHECK_MESSAGE(endings[ending] > 0, "no step was ", ending);
  }
}

}  // namespace
}  // namespace harness::programs
