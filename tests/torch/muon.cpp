// zerocore's side of muon_test.py. It reads whether to match AdamW's RMS, a matrix's rows and columns, its first values
// and each step's gradient. It trains on two ranks, and prints the last values.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <span>
#include <vector>
#include <zerocore/runtime.hpp>

namespace zc = zerocore;

namespace {

struct Matrix {
  std::int64_t rows = 0, columns = 0;
  std::vector<float> values{};

  void describe(zc::Manifest& manifest) const { manifest.add(manifest.add_unit("unit"), {"matrix", {rows, columns}}); }
  void initialize(zc::ParamId, std::int64_t offset, std::span<float> out) const {
    std::copy_n(values.begin() + offset, out.size(), out.begin());
  }
};

}  // namespace

int main() {
  bool match_rms_adamw = false;
  Matrix matrix;
  std::cin >> match_rms_adamw >> matrix.rows >> matrix.columns;
  matrix.values.assign(std::istream_iterator<float>(std::cin), {});
  const zc::Config config{.precision = zc::Config::Precision::f32,
                          .rule = zc::Config::Rule::muon,
                          .options = {.groups = {{.match_rms_adamw = match_rms_adamw}}}};
  zc::run_on_threads(2, [&](const zc::ThreadComm& comm) {
    zc::AnyOptimizer optimizer(matrix, config, comm);
    const zc::ParamId param(0);
    const std::int64_t size = matrix.rows * matrix.columns;
    for (auto gradient = matrix.values.begin() + size; gradient != matrix.values.end(); gradient += size) {
      zc::Pass pass = optimizer.begin_pass();
      zc::Gradients open = pass.open(zc::UnitId(0));
      std::copy_n(gradient, size, open.view<float>(param).begin());
      open.commit();
      pass.finish();
      optimizer.step();
    }
    for (const float value : optimizer.read(param)) {
      if (comm.rank() == 0) std::cout << std::setprecision(9) << value << '\n';
    }
  });
}
