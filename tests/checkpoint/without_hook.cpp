// Must not compile: resuming would silently restart this scaler's count.
#include <zerocore/checkpoint.hpp>

struct CountingScaler {
  int steps = 0;

  [[nodiscard]] float scale() const { return steps < 100 ? 1.0F : 1024.0F; }
  void update(const zerocore::ScaleFeedback&) { ++steps; }
};

struct Net {
  void describe(zerocore::Manifest&);
  void initialize(zerocore::ParamId, std::int64_t, std::span<float>);
};

void save_it(zerocore::ShardedOptimizer<Net, zerocore::Policies<zerocore::Scaler<CountingScaler>>>& optimizer) {
  zerocore::save(optimizer, "folder");
}
