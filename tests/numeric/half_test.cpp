#include "numeric/formats.hpp"

namespace {

template <class From, class To>
struct Convert {
  using Row = zc::detail::Row;
  static constexpr int granule = 1;
  const From* from;
  To* to;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row&, std::int64_t at) const {
    V::load(from + at).store(to + at);
  }
};

/// Calls `check` with the results of the scalar conversion, and then of each instruction set's.
template <class To, class From, class Check>
void convert_every_way(const std::vector<From>& from, const Check& check) {
  std::vector<To> to(from.size());
  std::ranges::transform(from, to.begin(), [](From value) { return static_cast<To>(value); });
  check(to);
  on_each_instruction_set([&](zc::detail::HostLoops& loops) {
    std::ranges::fill(to, To(1.0F));
    const zc::detail::Row row{0, std::ssize(from)};
    loops.run(Convert<From, To>{from.data(), to.data()}, {&row, 1});
    check(to);
  });
}

bool lacks(zc::InstructionSet set) { return std::ranges::count(zc::available_instruction_sets(), set) == 0; }

}  // namespace

TEST_CASE_TEMPLATE("all 65,536 values widen exactly", T, zc::f16, zc::bf16) {
  std::vector<T> all(65536);
  for (std::size_t bits = 0; bits < all.size(); ++bits) all[bits] = T::from_bits(static_cast<std::uint16_t>(bits));
  convert_every_way<float>(all, [&](const std::vector<float>& wide) {
    const auto wrong = std::ranges::mismatch(
        all, wide, [](T narrow, float value) { return same_bits(Definition<T>::value(narrow.bits()), value); });
    CHECK(wrong.in1 - all.begin() == 65536);
  });
}

TEST_CASE_TEMPLATE("every value, every tie and their neighbours round to nearest even", T, zc::f16, zc::bf16) {
  std::vector<float> inputs;
  std::vector<int> expected;
  const auto expect = [&](float input, int bits) {
    inputs.insert(inputs.end(), {input, -input});
    expected.insert(expected.end(), {bits, bits | 0x8000});
  };
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (int bits = 0; bits < Definition<T>::infinity; ++bits) {
    const auto tie = static_cast<float>((Definition<T>::magnitude(bits) + Definition<T>::magnitude(bits + 1)) / 2);
    expect(Definition<T>::value(bits), bits);
    expect(std::nextafter(tie, 0.0F), bits);
    expect(tie, bits + bits % 2);
    expect(std::nextafter(tie, infinity), bits + 1);
  }
  expect(infinity, Definition<T>::infinity);
  expect(std::numeric_limits<float>::max(), Definition<T>::infinity);
  while (inputs.size() % 16 != 0) expect(std::numeric_limits<float>::denorm_min(), 0);

  convert_every_way<T>(inputs, [&](const std::vector<T>& narrow) {
    const auto wrong = std::ranges::mismatch(narrow, expected, {}, &T::bits);
    CHECK(wrong.in1 - narrow.begin() == std::ssize(narrow));
  });
}

TEST_CASE_TEMPLATE("no NaN narrows to a number", T, zc::f16, zc::bf16) {
  std::vector<float> nans;
  for (const std::uint32_t payload : {1U, 0x1000U, 0x8000U, 0xffffU, 0x3fffffU, 0x400000U, 0x7f8000U, 0x7fffffU}) {
    for (const std::uint32_t top : {0x7f800000U, 0xff800000U}) nans.push_back(std::bit_cast<float>(top | payload));
  }
  convert_every_way<T>(nans, [](const std::vector<T>& narrow) {
    for (const T value : narrow) CHECK((value.bits() & 0x7fff) > Definition<T>::infinity);
  });
}

#if defined(__x86_64__)
// The tests above pass over an instruction set that is missing. These make the summary say so.
TEST_CASE("AVX2 is among the instruction sets tested" * doctest::skip(!__builtin_cpu_supports("avx2"))) {
  CHECK_FALSE(lacks(zc::InstructionSet::avx2));
}
TEST_CASE("AVX-512 is among the instruction sets tested" * doctest::skip(!__builtin_cpu_supports("avx512f"))) {
  CHECK_FALSE(lacks(zc::InstructionSet::avx512));
}
#elif defined(__aarch64__)
TEST_CASE("NEON is among the instruction sets tested") { CHECK_FALSE(lacks(zc::InstructionSet::neon)); }
#endif
