#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>
#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/model/given_gradient.hpp>

namespace zerocore::detail {

/// One chunk's gradients, while the model writes them.
struct OpenChunk {
  /// Memory is cleared only where it has to be: `add` into a stale parameter is a plain copy.
  enum class Content : char {
    stale,
    zeros,
    gradient,
    queued,  ///< A gradient that `add` has yet to launch the kernel for.
  };

  Buffer buffer;                 ///< Null until a parameter of this chunk is touched.
  std::vector<Content> content;  ///< For each of its parameters.
  bool is_sum = false;           ///< The buffer is the gradient sum itself. See SumState::lent.
  bool viewed = false;
};

/// The same for all of a unit's chunks.
struct OpenGradients {
  UnitId unit;
  std::vector<OpenChunk> chunks;
};

/// Takes gradients from the model, and hands them to the sums.
class GradientFlow {
 public:
  GradientFlow(Context& context, Shards& shards, DeferredUpdates& deferred, WeightFlow& weights, Sums& sums,
               StepState& step, const Progress& progress)
      : context_(context),
        shards_(shards),
        deferred_(deferred),
        weights_(weights),
        sums_(sums),
        step_(step),
        progress_(progress) {}

  [[nodiscard]] OpenGradients open(UnitId unit) const {
    return {unit, std::vector<OpenChunk>(context_.layout.chunks(unit).size())};
  }

  /// Whether committing it concerns other ranks. That depends on the layout alone.
  [[nodiscard]] bool is_sharded(UnitId unit) const {
    return std::ranges::any_of(context_.layout.chunks(unit), &Chunk::reduces_at_commit);
  }

  std::byte* view(OpenGradients& opened, ParamId param) {
    const Location& location = context_.layout.locate(param);
    const Chunk& chunk = context_.layout.chunk(location.chunk);
    OpenChunk& open_chunk = touch(opened, location.chunk);
    if (open_chunk.content[location.in_list] == Content::stale) {
      // An accelerator pays for each launch, and the host for each byte that leaves its caches. Clearing also makes the
      // model's stream wait for the buffer's last user.
      context_.streams.accelerated() ? clear(chunk, open_chunk, 0, chunk.params.size())
                                     : clear(chunk, open_chunk, location.in_list, location.in_list + 1);
    }
    open_chunk.content[location.in_list] = Content::gradient;
    open_chunk.viewed = true;
    return open_chunk.buffer->data + location.offset * bytes_of(chunk.type);
  }

  /// On a GPU it takes one launch for each type of parameter, unless a parameter is given twice.
  void add(OpenGradients& opened, std::span<const GivenGradient> gradients) {
    const auto counts = [&](ParamId param) { return !progress_.frozen.contains(param.index()); };
    if (gradients.size() == 1 && gradients[0].owner && counts(gradients[0].param) && adopt(opened, gradients[0]))
      return;
    for (const GivenGradient& given : gradients) {  // so that nothing has been added if memory runs out
      if (counts(given.param)) touch(opened, context_.layout.locate(given.param).chunk);
    }
    for (const bool fp32 : {false, true}) {
      for (const GivenGradient& given : gradients) {
        const Chunk& chunk = context_.layout.chunk(context_.layout.locate(given.param).chunk);
        if (counts(given.param) && (chunk.type == DataType::f32) == fp32) enqueue(opened, given);
      }
      launch_queued();
    }
  }

  void mark_unused(OpenGradients& opened, ParamId param) const {
    const Location& location = context_.layout.locate(param);
    OpenChunk& open_chunk = opened.chunks[location.chunk - context_.layout.first_chunk(opened.unit)];
    if (open_chunk.buffer) open_chunk.content[location.in_list] = Content::stale;
  }

  /// Notes which parameters have gradients, adds what needs no other rank, and returns the unit's chunks that do.
  BitSet close(OpenGradients& opened) {
    BitSet to_reduce(opened.chunks.size());
    step_.committed = true;
    for (std::size_t i = 0; i < opened.chunks.size(); ++i) {
      OpenChunk& open_chunk = opened.chunks[i];
      if (!open_chunk.buffer) continue;
      const std::size_t index = context_.layout.first_chunk(opened.unit) + i;
      const bool any = seal(context_.layout.chunk(index), open_chunk);
      if (!context_.layout.chunk(index).reduces_at_commit()) {
        add_locally(index, open_chunk, any);
        open_chunk = {};
      } else if (any) {
        to_reduce.insert(i);
      }
    }
    return to_reduce;
  }

  /// Takes part in reducing a unit. `givers(i)` is the RankSet that has gradients in its i-th chunk.
  template <class Givers>
  void serve(UnitId unit, const OpenGradients* own, const Givers& givers) {
    deferred_.catch_up(unit);
    for (std::size_t i = 0; i < context_.layout.chunks(unit).size(); ++i) {
      const Chunk& chunk = context_.layout.chunks(unit)[i];
      if (!chunk.held() || !chunk.reduces_at_commit()) continue;
      const RankSet giving = givers(i);
      sums_.reduce(context_.layout.first_chunk(unit) + i,
                   giving[to_size(context_.peers.rank())] ? own->chunks[i].buffer : nullptr, giving);
    }
  }

  /// Ends gradients that were not committed.
  void drop(OpenGradients& opened) {
    step_.abandoned = true;
    for (std::size_t i = 0; i < opened.chunks.size(); ++i) {
      const OpenChunk& open_chunk = opened.chunks[i];
      if (open_chunk.is_sum) step_.sums[context_.layout.first_chunk(opened.unit) + i] = {};
      if (open_chunk.buffer) context_.streams.note_model_work(*open_chunk.buffer);
    }
  }

 private:
  using Content = OpenChunk::Content;

  /// Only a later commit can add to this sum, so statistics taken now are the step's.
  [[nodiscard]] static bool is_final(const Chunk& chunk, const OpenChunk& open_chunk) {
    return open_chunk.is_sum && chunk.alone();
  }

  /// Makes the framework's own memory the open chunk, where it can be reduced from there.
  bool adopt(OpenGradients& opened, const GivenGradient& given) {
    const std::size_t index = context_.layout.locate(given.param).chunk;
    OpenChunk& open_chunk = opened.chunks[index - context_.layout.first_chunk(opened.unit)];
    const std::int64_t bytes = unpadded_bytes(context_, shards_[index].chunk);
    if (open_chunk.buffer || bytes == 0 || reinterpret_cast<std::uintptr_t>(given.data) % 64 != 0) return false;
    deferred_.catch_up(opened.unit);
    auto* const data = static_cast<std::byte*>(const_cast<void*>(given.data));
    open_chunk.buffer = {new Allocation{data, bytes}, [owner = given.owner](Allocation* adopted) { delete adopted; }};
    open_chunk.content = {Content::gradient};
    ++step_.sums[index].times_opened;
    return true;
  }

  OpenChunk& touch(OpenGradients& opened, std::size_t index) {
    OpenChunk& open_chunk = opened.chunks[index - context_.layout.first_chunk(opened.unit)];
    if (open_chunk.buffer) return open_chunk;
    deferred_.catch_up(opened.unit);
    const Shard& shard = shards_[index];
    SumState& sum = step_.sums[index];
    open_chunk.content.assign(shard.chunk.params.size(), Content::stale);
    const bool narrow = shard.format.sum_type != shard.chunk.type;
    open_chunk.is_sum = !sum.filled && !sum.lent && !shard.offloaded() && !shard.chunk.reduces_at_commit() &&
                        (!narrow || sums_.may_stay_narrow(index));
    if (open_chunk.is_sum) {
      open_chunk.buffer = shard.home.sum;
      sum.lent = true;
      sum.narrow = narrow;
    } else {
      if (sum.narrow && sum.lent && !sum.spare) sum.spare = weights_.borrow(shard.chunk, "the open gradients");
      open_chunk.buffer = weights_.borrow(shard.chunk, "the open gradients");
      if (sum.narrow && !sum.lent && !shard.offloaded()) {  // This buffer holds nothing yet, so it can help to widen.
        sums_.take_narrow(index, open_chunk.buffer);
        sums_.accumulate(index, open_chunk.buffer);
      }
    }
    ++sum.times_opened;
    return open_chunk;
  }

  void enqueue(OpenGradients& opened, const GivenGradient& given) {
    const Location& location = context_.layout.locate(given.param);
    const Chunk& chunk = context_.layout.chunk(location.chunk);
    OpenChunk& open_chunk = touch(opened, location.chunk);
    Content& content = open_chunk.content[location.in_list];
    if (content == Content::queued) launch_queued();
    const bool keep = std::exchange(content, Content::gradient) == Content::gradient;
    const std::int64_t size = context_.layout.size(given.param);
    if (size == 0) return;
    content = Content::queued;
    queued_.kernels = context_.code(chunk).gradients;
    queued_.contents.push_back(&content);
    queued_.allocations.push_back(open_chunk.buffer.get());
    queued_.additions.push_back({open_chunk.buffer->data + location.offset * bytes_of(chunk.type), given.data, size,
                                 keep, is_final(chunk, open_chunk) ? sums_.stats(given.param) : nullptr});
  }

  void launch_queued() {
    if (queued_.additions.empty()) return;
    for (Content* content : queued_.contents) *content = Content::gradient;
    context_.streams.submit(StreamRole::compute, queued_.allocations,
                            [&](Launch launch) { queued_.kernels->add(launch, queued_.additions); });
    if (std::ranges::any_of(queued_.additions, [](const Addition& added) { return added.stats != nullptr; })) {
      context_.streams.note_last_work(StreamRole::compute, sums_.stats_allocation());
    }
    queued_.contents.clear();
    queued_.allocations.clear();
    queued_.additions.clear();
  }

  /// Zeroes the stale parameters in [first, last) of a chunk's list, a run at a time.
  void clear(const Chunk& chunk, OpenChunk& open_chunk, std::size_t first, std::size_t last) {
    const auto offset = [&](std::size_t i) {
      return i < chunk.params.size() ? context_.layout.locate(chunk.params[i]).offset * bytes_of(chunk.type)
                                     : std::min(chunk.size() * bytes_of(chunk.type), open_chunk.buffer->bytes);
    };
    for (std::size_t begin = first; begin < last; ++begin) {
      std::size_t end = begin;
      while (end < last && open_chunk.content[end] == Content::stale) open_chunk.content[end++] = Content::zeros;
      context_.streams.zero({open_chunk.buffer, offset(begin)}, offset(end) - offset(begin), StreamRole::compute);
      begin = end;
    }
  }

  /// Makes an open chunk fit to be summed, and says whether it holds any gradient that counts.
  bool seal(const Chunk& chunk, OpenChunk& open_chunk) {
    bool any = false;
    for (std::size_t i = 0; i < chunk.params.size(); ++i) {
      if (open_chunk.content[i] != Content::gradient || progress_.frozen.contains(chunk.params[i].index())) continue;
      step_.present.insert(chunk.params[i].index());
      step_.given.insert(chunk.params[i].index());
      any = true;
    }
    clear(chunk, open_chunk, 0, chunk.params.size());
    context_.streams.note_model_work(*open_chunk.buffer);
    return any;
  }

  void add_locally(std::size_t index, const OpenChunk& open_chunk, bool any) {
    SumState& sum = step_.sums[index];
    if (open_chunk.is_sum) {
      sum.lent = false;
      sum.filled = any;
      sum.narrow = sum.narrow && any;
      sum.measured = any && is_final(context_.layout.chunk(index), open_chunk) && !open_chunk.viewed;
    } else if (any) {
      sum.waiting.push_back(open_chunk.buffer);
    }
    if (sum.lent) return;
    if (Buffer spare = std::move(sum.spare); spare && sum.narrow) {  // It goes last: fp32 sums are in order of commit.
      sums_.take_narrow(index, spare);
      sum.waiting.push_back(std::move(spare));
    }
    for (const Buffer& opened : sum.waiting) sums_.accumulate(index, opened);
    sum.waiting.clear();
  }

  Context& context_;
  Shards& shards_;
  DeferredUpdates& deferred_;
  WeightFlow& weights_;
  Sums& sums_;
  StepState& step_;
  const Progress& progress_;
  /// Empty between calls, and kept for its capacity.
  struct {
    GradientKernels* kernels = nullptr;
    std::vector<Content*> contents;
    std::vector<Allocation*> allocations;
    std::vector<Addition> additions;
  } queued_;
};

}  // namespace zerocore::detail
