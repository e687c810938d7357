#include <limits>
#include <random>
#include <string>
#include <vector>

#include <zerocore/device/host_threads.hpp>
#include <zerocore/engine/ranks/partition.hpp>
#include <zerocore/layout/reserves.hpp>

#include "support/doctest.hpp"

namespace zc = zerocore;

namespace {

zc::detail::Layout layout_of(const std::vector<std::int64_t>& sizes, int ranks, zc::ShardPlan plan,
                             std::int64_t chunk_bytes = 1 << 30, int rank = 0) {
  zc::Manifest manifest;
  const zc::UnitId unit = manifest.add_unit("unit");
  for (const std::int64_t size : sizes) manifest.add(unit, {std::to_string(manifest.parameter_count()), {size}});
  return {manifest, zc::detail::DataType::bf16, ranks, chunk_bytes, [&](const zc::ShardContext&) { return plan; }, {},
          {rank}};
}

}  // namespace

TEST_CASE("the shards hold every element exactly once, at aligned places that do not overlap") {
  std::minstd_rand random(7);
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(trial);
    std::vector<std::int64_t> sizes(1 + random() % 6);
    for (std::int64_t& size : sizes) size = random() % 3 == 0 ? 0 : static_cast<std::int64_t>(random() % 2000);
    const int ranks = 1 + trial % 5;
    const auto layout = layout_of(sizes, ranks, {.stage = 3, .parameters_per_cut = trial % 3}, 1 + trial * 20);
    std::vector<std::int64_t> covered(sizes.size());
    bool sound = true;
    for (const zc::detail::Chunk& chunk : layout.chunks()) {
      for (int shard = 0; shard < ranks; ++shard) {
        std::int64_t end = 0;
        for (const zc::detail::Piece& piece : layout.pieces(chunk, shard)) {
          sound = sound && piece.in_param == covered[piece.param.index()] && piece.in_param % 128 == 0 &&
                  piece.in_shard >= end && piece.in_shard % 128 == 0 &&
                  piece.in_chunk == layout.locate(piece.param).offset + piece.in_param;
          covered[piece.param.index()] += piece.size;
          end = piece.in_shard + piece.size;
        }
        sound = sound && end <= chunk.shard_size;
      }
    }
    CHECK(sound);
    CHECK(covered == sizes);
  }
}

TEST_CASE("a cut for each tensor gives every rank an equal slice of each") {
  const auto layout = layout_of({4096, 512}, 4, {.stage = 3, .parameters_per_cut = 1});
  for (int shard = 0; shard < 4; ++shard) {
    CHECK(layout.piece(zc::ParamId(0), shard).size == 1024);
    CHECK(layout.piece(zc::ParamId(1), shard).size == 128);
  }
}

TEST_CASE("a chunk fills up to its size, and a larger parameter has one to itself") {
  const auto layout = layout_of({256, 256, 256, 5000, 1}, 1, {}, 1024);
  std::vector<std::size_t> counts;
  for (const zc::detail::Chunk& chunk : layout.chunks()) counts.push_back(chunk.params.size());
  CHECK(counts == std::vector<std::size_t>{2, 1, 1, 1});
}

TEST_CASE("a parameter of more than 2^31 elements has the right pieces, bytes and messages") {
  constexpr std::int64_t half = 5LL << 30;
  const auto layout = layout_of({2 * half - 3}, 2, {.stage = 3}, 1 << 30, 1);
  const zc::detail::Piece second = layout.piece(zc::ParamId(0), 1);
  CHECK(second.in_param == half);
  CHECK(second.size == half - 3);

  const zc::detail::PlacedChunk placed{layout.chunk(0), {.master_bytes = 4, .moment_bytes = 4, .moments = 2}, {}};
  CHECK(placed.bytes_at_home().total() ==
        18 * half + 512);  // each moment is 20 GiB, and so is followed by 256 spare bytes

  std::vector<std::int64_t> slice;
  const auto division = zc::detail::Partition::among_shards(layout.chunk(0));
  division.for_each_slice(1, [&](std::int64_t at, std::int64_t, std::int64_t size) { slice = {at, size}; });
  CHECK(slice == std::vector<std::int64_t>{half, half});
  std::byte start{};
  const zc::Exchange exchange = division.gather(&start, &start, 2, {});
  CHECK(exchange.sends.at(0).bytes == 2 * half);
  CHECK(exchange.receives.at(0).bytes == 2 * half);
}

TEST_CASE("ranks share only the cores that they have in common") {
  using zc::detail::Cores;
  const Cores unbound{1, 0xff};
  const std::vector<Cores> mixed{unbound, unbound, {2, 0xff}, {2, 0xff00}, {3, 0b1}, {3, 0b1}};
  CHECK(cores_for_rank(mixed[0], mixed) == 4);
  CHECK(cores_for_rank(mixed[2], mixed) == 8);
  CHECK(cores_for_rank(mixed[4], mixed) == 1);
}

TEST_CASE("nodes are found where each machine's ranks are consecutive, and as many") {
  const auto ranks_per_node = [](std::initializer_list<std::size_t> machines) {
    std::vector<zc::detail::Cores> all;
    for (const std::size_t machine : machines) all.push_back({machine, {}});
    return find_ranks_per_node(all);
  };
  CHECK(ranks_per_node({7, 7, 7}) == 3);
  CHECK(ranks_per_node({7, 7, 5, 5, 6}) == 2);
  CHECK(ranks_per_node({7, 7, 5, 5, 5, 5}) == 6);
  CHECK(ranks_per_node({7, 5, 7, 5}) == 1);
}

TEST_CASE("a prefetch deeper than the model needs no more room than the whole model") {
  const zc::detail::Layout layout = layout_of({256}, 2, {.stage = 3});
  CHECK(usual_loans(layout, std::numeric_limits<int>::max()) == usual_loans(layout, 0));
}

#if defined(_OPENMP)
TEST_CASE("a rank may use as many cores as OpenMP would, also when that has pinned its thread") {
  CHECK(zc::detail::Cores::of_this_thread().allowed.count() == static_cast<std::size_t>(omp_get_num_procs()));
}
#endif
