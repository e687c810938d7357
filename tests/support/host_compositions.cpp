#include <cstring>

#include "support/rig_of.hpp"

namespace harness {
namespace {

/// Its fresh memory holds NaN in every precision, so nothing can rely on zeros, or let padding reach a result.
struct PoisonedHost : zc::HostDevice {
  int rank;
  decltype(Setup::may_allocate) may_allocate;
  decltype(Setup::on_free) on_free;

  [[nodiscard]] void* allocate(zc::Memory memory, std::int64_t bytes) const {
    void* const data = !may_allocate || may_allocate(rank, bytes) ? HostDevice::allocate(memory, bytes) : nullptr;
    return data == nullptr ? nullptr : std::memset(data, 0xff, static_cast<std::size_t>(bytes));
  }

  void deallocate(zc::Memory memory, void* data, std::int64_t bytes) const {
    if (on_free) on_free(rank, bytes);
    HostDevice::deallocate(memory, data, bytes);
  }
};

template <class Weight, class Sum, class Master, class Update, class Moments = zc::Fp32Moments>
Composition on_host(const char* name) {
  using P = PoliciesWith<zc::Precision<Weight, Sum>, zc::Storage<Master, Moments>, zc::Update<Update>,
                         zc::Device<PoisonedHost>, zc::Comm<zc::ThreadComm>>;
  return composition_of<P>(name,
                           [](const Composition& self, const Description& model, const Setup& setup,
                              zc::ThreadComm comm) -> std::unique_ptr<Rig> {
                             return std::make_unique<RigOf<P>>(
                                 self, model, setup, PoisonedHost{{}, comm.rank(), setup.may_allocate, setup.on_free},
                                 comm);
                           });
}

}  // namespace

// Sharding is chosen at run time, so only these four slots vary.
const std::vector<Composition>& compositions() {
  using zc::bf16, zc::f16;
  static const std::vector<Composition> all {
    on_host<bf16, float, zc::SplitMaster, zc::AdamW>("bf16, float sums, SplitMaster, AdamW"),
        on_host<f16, f16, zc::Fp32Master, zc::Sgd>("f16, f16 sums, Fp32Master, Sgd"),
#if ZEROCORE_EVERY_COMPOSITION
        on_host<float, float, zc::Fp32Master, zc::Sgd>("float, Sgd"),
        on_host<float, float, zc::Fp32Master, zc::Adam>("float, Adam"),
        on_host<bf16, bf16, zc::SplitMaster, zc::Sgd>("bf16, bf16 sums, SplitMaster, Sgd"),
        on_host<bf16, bf16, zc::Fp32Master, zc::AdamW>("bf16, bf16 sums, Fp32Master, AdamW"),
        on_host<bf16, float, zc::CastOnGather, zc::Adam>("bf16, float sums, CastOnGather, Adam"),
        on_host<f16, float, zc::CastOnGather, zc::AdamW>("f16, float sums, CastOnGather, AdamW"),
        on_host<bf16, bf16, zc::SplitMaster, zc::AdamW, zc::Int8Moments>(
            "bf16, bf16 sums, SplitMaster, Int8Moments, AdamW"),
        on_host<f16, f16, zc::CastOnGather, zc::Lion>("f16, f16 sums, CastOnGather, Lion"),
#endif
  };
  return all;
}

}  // namespace harness
