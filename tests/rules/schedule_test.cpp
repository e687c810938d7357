// How the ranks share Muon's products, for models of real size.
#include <zerocore/layout/matrix_schedule.hpp>

#include "rules/on_host.hpp"

namespace rules {
namespace {

zc::Manifest gpt2(int layers) {
  zc::Manifest manifest;
  for (int layer = 0; layer < layers; ++layer) {
    const zc::UnitId unit = manifest.add_unit(std::to_string(layer));
    for (const auto& [rows, columns] : {std::pair(2304, 768), {768, 768}, {3072, 768}, {768, 3072}})
      manifest.add(unit, {std::to_string(manifest.parameter_count()), {rows, columns}});
  }
  return manifest;
}

using OnlyMuon = zc::Policies<zc::Update<zc::Muon>>;

TEST_CASE("on GPT-2's shapes, no rank has a tenth more than its share of the multiplications") {
  const zc::Manifest manifest = gpt2(12);
  const zc::detail::Formats formats = zc::detail::formats_of<OnlyMuon>({});
  for (const int ranks : {2, 3, 4}) {
    for (const bool in_bf16 : {false, true}) {
      const zc::detail::Layout layout(manifest, formats.precision, ranks, 32 << 20,
                                      [](const auto&) { return zc::ShardPlan{2}; });
      const zc::detail::MatrixSchedule schedule({manifest, layout, formats, in_bf16, 32 << 20},
                                                layout.rank_groups().front());
      Exact work(static_cast<std::size_t>(ranks));
      std::size_t matrices = 0;
      for (const zc::detail::Wave& wave : schedule.waves()) {
        for (const auto& bundle : wave.bundles) {
          // One product over the long side, and half of one over each side.
          work[static_cast<std::size_t>(bundle.owner)] += 1.5 * static_cast<double>(bundle.size()) / 768 + 768 / 2.0;
          ++matrices;
        }
      }
      CHECK(matrices == 48);
      CHECK(std::ranges::max(work) <= 1.1 / ranks * std::accumulate(work.begin(), work.end(), 0.0));
    }
  }
}

TEST_CASE("two ranks divide the seven matrices of one Llama layer as evenly as can be") {
  zc::Manifest manifest;
  const zc::UnitId unit = manifest.add_unit("layer");
  for (const std::int64_t rows : {4096, 4096, 4096, 4096, 11008, 11008, 11008})
    manifest.add(unit, {std::to_string(manifest.parameter_count()), {rows, 4096}});
  const zc::detail::Formats formats = zc::detail::formats_of<OnlyMuon>({});
  const zc::detail::Layout layout(manifest, formats.precision, 2, 32 << 20,
                                  [](const auto&) { return zc::ShardPlan{2}; });
  const zc::detail::MatrixSchedule schedule({manifest, layout, formats, false, 32 << 20}, layout.rank_groups().front());
  std::array<std::int64_t, 2> rows{};
  for (const zc::detail::Wave& wave : schedule.waves()) {
    for (const auto& bundle : wave.bundles) rows.at(static_cast<std::size_t>(bundle.owner)) += bundle.size() / 4096;
  }
  CHECK(std::ranges::max(rows) <= 2 * 11008 + 4096);
  CHECK(rows[0] + rows[1] == 3 * 11008 + 4 * 4096);
}

TEST_CASE("Muon's buffers do not grow with the number of layers") {
  const auto buffers = [](int layers) {
    return static_cast<double>(zc::plan<OnlyMuon>(gpt2(layers), 4).bytes(zc::MemoryKind::buffers));
  };
  CHECK(buffers(2000) <= 1.25 * buffers(48));
}

}  // namespace
}  // namespace rules
