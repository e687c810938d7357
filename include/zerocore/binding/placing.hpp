// Asks a placement where chunks go, for the engine and `plan` alike.
#pragma once

#include <cstddef>
#include <vector>

#include <zerocore/binding/policy_bindings.hpp>
#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

inline ChunkInfo describe_chunk(std::size_t index, const PlacedChunk& placed) {
  const PlacedChunk on_device{placed.chunk, placed.format, {Memory::device, true}};
  return {index, placed.chunk.unit, on_device.bytes_at_home().total(), placed.residence.memory};
}

/// Without an accelerator, only a placement that has a disk is asked.
ZEROCORE_DETAIL_RARE inline std::vector<PlacedChunk> place_chunks(const Layout& layout, const Formats& formats,
                                                                  AnyPlacement& placement, bool accelerated) {
  const bool has_disk = placement.page_memory_bytes() > 0;
  std::vector<PlacedChunk> chunks;
  for (const Chunk& chunk : layout.chunks()) {
    PlacedChunk placed{chunk, formats.of(chunk), {Memory::host, accelerated}};
    ChunkInfo info = describe_chunk(chunks.size(), placed);
    if (chunk.held() && (accelerated || has_disk)) info.home = placement.place(info);
    if (info.home == Memory::disk && !has_disk)
      throw UsageError("the placement chose the disk, but has no folder there: derive it from DiskPlacement");
    if (accelerated || info.home == Memory::disk) placed.residence.memory = info.home;
    const RuleFormat& rule = formats.rule_of(chunk);
    placed.residence.gpu_updates = accelerated && chunk.held() && chunk.trainable && rule.norm_count == 0 &&
                                   !rule.on_matrices && placement.updated_on_device(info);
    chunks.push_back(placed);
  }
  return chunks;
}

}  // namespace zerocore::detail
