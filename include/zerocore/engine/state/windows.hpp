#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/state/homes.hpp>
#include <zerocore/engine/state/state_fields.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// Reads and writes a shard's state as fp32 in host memory, whatever its storage and wherever it lives. State on an
/// accelerator passes through a small buffer that is reserved for it.
///
/// A range lies within one piece. It starts at a multiple of `element_alignment`, and ends at one or at the end of the
/// piece.
class Windows {
 public:
  /// A good number of elements for one call.
  static constexpr std::int64_t size = 1 << 18;

  ZEROCORE_DETAIL_RARE Windows(Context& context, Shards& shards, Homes& homes) : context_(context), homes_(homes) {
    std::int64_t bytes = 0;
    for (std::size_t index = 0; index < shards.size() && context.streams.accelerated(); ++index) {
      if (!shards[index].chunk.held()) continue;
      const std::int64_t elements = std::min(size, shards[index].chunk.shard_size);
      const ChunkFormat& format = shards[index].format;
      bytes = std::max({bytes, 4 * elements, format.average_offset(elements) + format.average_bytes(elements),
                        elements * (shards[index].weight_bytes() + format.master_bytes)});
    }
    buffer_ = context.allocator.allocate(Memory::host, MemoryKind::buffers, bytes, "reading state from the device");
  }

  void read(const Shard& shard, StateField field, std::int64_t in_shard, std::span<float> out) {
    if (field.is_working()) {
      return visit_working(shard, Use::read, in_shard, std::ssize(out),
                           [&](std::byte* run, std::int64_t at, std::size_t count) {
                             widen(run, shard.chunk.type, out.subspan(to_size(at), count));
                           });
    }
    visit(shard, field, Use::read, in_shard, std::ssize(out), [&](const Span& span) {
      const std::span run = out.subspan(to_size(span.begin - in_shard), to_size(span.end - span.begin));
      if (field.is_average()) return widen(span.average_at(span.begin).data(), DataType::f32, run);
      context_.code(shard.chunk).codec->decode(span.arrays(), field, span.begin - span.origin, run);
    });
  }

  /// Writing masters also rounds this shard's weights. WeightFlow::publish then spreads them.
  void write(const Shard& shard, StateField field, std::int64_t in_shard, std::span<const float> in) {
    if (field.is_working()) {
      return visit_working(shard, Use::change, in_shard, std::ssize(in),
                           [&](std::byte* run, std::int64_t at, std::size_t count) {
                             with_type(shard.chunk.type, [&]<class T>(T) {
                               std::ranges::transform(in.subspan(to_size(at), count), reinterpret_cast<T*>(run),
                                                      [](float value) { return T(value); });
                             });
                           });
    }
    visit(shard, field, Use::change, in_shard, std::ssize(in), [&](const Span& span) {
      const std::span run = in.subspan(to_size(span.begin - in_shard), to_size(span.end - span.begin));
      if (field.is_average()) return void(std::ranges::copy(std::as_bytes(run), span.average_at(span.begin).data()));
      context_.code(shard.chunk).codec->encode(span.arrays(), field, span.begin - span.origin, run);
    });
  }

  /// Writes masters that have no history, so their moving average starts from them too.
  void start_from(const Shard& shard, std::int64_t in_shard, std::span<const float> masters) {
    write(shard, {}, in_shard, masters);
    if (shard.format.averages) write(shard, StateField::average(), in_shard, masters);
  }

  /// After masters were written: an element whose moments or average are not finite starts again from its master.
  ZEROCORE_DETAIL_RARE void mend(const Shard& shard, std::int64_t in_shard, std::span<const float> masters) {
    std::vector<float> values(masters.size());
    std::vector<bool> bad;
    for (const StateField field : fields_in(shard.format)) {
      if (field.is_master()) continue;
      read(shard, field, in_shard, values);
      for (std::size_t i = find_non_finite(values); i < values.size(); ++i) {
        bad.resize(values.size());
        if (!is_finite(values[i])) bad[i] = true;
      }
    }
    for (const StateField field : fields_in(shard.format)) {
      if (field.is_master() || bad.empty()) continue;
      read(shard, field, in_shard, values);
      for (std::size_t i = 0; i < values.size(); ++i) {
        if (bad[i]) values[i] = field.is_average() ? masters[i] : 0;
      }
      write(shard, field, in_shard, values);
    }
  }

  /// Calls `see(offset from in_shard, values)` on a range of a complete gradient sum, a run at a time.
  ZEROCORE_DETAIL_RARE void read_sum(const Shard& shard, DataType type, std::int64_t in_shard, std::int64_t count,
                                     FunctionRef<void(std::int64_t, std::span<const float>)> see) {
    std::vector<float> values;
    homes_.visit(shard, {{{Use::none, Use::read}}}, in_shard, in_shard + count, [&](const Span& span) {
      for (std::int64_t at = span.begin; at < span.end; at += size) {
        values.resize(to_size(std::min(size, span.end - at)));
        Place place = span.sum_at(at, type);
        if (!span.is_on_host()) {
          context_.streams.copy({buffer_}, place, std::ssize(values) * bytes_of(type));
          place = {buffer_};
        }
        context_.streams.order(StreamRole::host, *place.buffer);
        widen(place.data(), type, values);
        see(at - in_shard, values);
      }
    });
  }

 private:
  template <class Work>
  static void with_type(DataType type, const Work& work) {
    type == DataType::f32 ? work(0.0F) : type == DataType::f16 ? work(f16{}) : work(bf16{});
  }

  ZEROCORE_DETAIL_RARE static void widen(const std::byte* from, DataType type, std::span<float> out) {
    with_type(type, [&]<class T>(T) {
      std::ranges::transform(std::span(reinterpret_cast<const T*>(from), out.size()), out.begin(),
                             [](T value) { return static_cast<float>(value); });
    });
  }

  /// Calls `convert(run in host memory, offset from in_shard, count)` on a range of this rank's working weights.
  ZEROCORE_DETAIL_RARE void visit_working(const Shard& shard, Use use, std::int64_t in_shard, std::int64_t count,
                                          FunctionRef<void(std::byte*, std::int64_t, std::size_t)> convert) {
    const bool staged = context_.streams.accelerated();
    for (std::int64_t at = 0; at < count; at += size) {
      const Place there = shard.in_whole() + (in_shard + at) * shard.weight_bytes(),
                  here = staged ? Place{buffer_} : there;
      const std::int64_t run = std::min(size, count - at);
      if (staged && use == Use::read) context_.streams.copy(here, there, run * shard.weight_bytes());
      context_.streams.submit(StreamRole::host, {here.buffer.get()},
                              [&](Launch) { convert(here.data(), at, to_size(run)); });
      if (staged && use != Use::read) context_.streams.copy(there, here, run * shard.weight_bytes());
    }
  }

  void visit(const Shard& shard, StateField field, Use use, std::int64_t in_shard, std::int64_t count,
             FunctionRef<void(const Span&)> convert) {
    const Homes::Uses uses = field.is_master() ? Homes::Uses{{{use, Use::none, use}}}
                                               : Homes::Uses{{{Use::none, Use::none, Use::none, use}}};
    const auto on_host = [&](const Span& span) {
      context_.streams.submit(StreamRole::host, span.allocations(), [&](Launch) { convert(span); });
    };
    homes_.visit(shard, uses, in_shard, in_shard + count, [&](const Span& span) {
      if (span.is_on_host()) return on_host(span);
      for (std::int64_t at = span.begin; at < span.end; at += size) {
        const Span staged = stage(span, at);
        const auto copy = [&](const Place& here, const Place& home, std::int64_t bytes) {
          use == Use::read ? context_.streams.copy(here, home, bytes) : context_.streams.copy(home, here, bytes);
        };
        if (use == Use::read) staged.pair_with(span, field, copy);
        on_host(staged);
        if (use != Use::read) staged.pair_with(span, field, copy);
      }
    });
  }

  /// A span in the buffer, with the arrays that another has.
  [[nodiscard]] Span stage(const Span& like, std::int64_t at) const {
    const Shard& shard = *like.shard;
    const std::int64_t capacity = std::min(size, shard.chunk.shard_size);
    Span staged{&shard, at, capacity, at, std::min(at + size, like.end), {}};
    for (const Array array : all_arrays) {
      if (like.places[array].buffer)
        staged.places[array] = {buffer_, array == Array::master ? capacity * shard.weight_bytes() : 0};
    }
    return staged;
  }

  Context& context_;
  Homes& homes_;
  Buffer buffer_;
};

}  // namespace zerocore::detail
