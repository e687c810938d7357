#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include <zerocore/engine/state/shards.hpp>

namespace zerocore::detail {

/// Reads and writes a shard's state as fp32 in host memory, whatever its storage and wherever it lives. State on an
/// accelerator passes through a small buffer that is reserved for it.
///
/// A range lies within one piece. It starts at a multiple of the grain, and ends at one or at the end of the piece.
class Windows {
 public:
  /// A good number of elements for one call.
  static constexpr std::int64_t size = 1 << 18;

  ZEROCORE_DETAIL_RARE Windows(Context& context, Shards& shards) : context_(context), shards_(shards) {
    std::int64_t bytes = 0;
    for (std::size_t index = 0; index < shards.size() && context.queues.accelerated(); ++index) {
      bytes = std::max(bytes, Plan(shards[index]).bytes);
    }
    buffer_ = context.allocator.allocate(Memory::host, MemoryKind::buffers, bytes, "reading state from the device");
  }

  void read(const Shard& shard, StateField field, std::int64_t in_shard, std::span<float> out) {
    if (field.is_average()) return read_plain(shard.average() + 4 * in_shard, DataType::f32, out);
    visit(shard, field, in_shard, out, false, [&](const StateArrays& state, std::int64_t at, std::span<float> part) {
      context_.code(shard.chunk).codec->decode(state, field, at, part);
    });
  }

  /// Writing masters also rounds this shard's weights. WeightFlow::publish then spreads them.
  void write(const Shard& shard, StateField field, std::int64_t in_shard, std::span<const float> in) {
    if (field.is_average()) return write_plain(shard.average() + 4 * in_shard, std::as_bytes(in));
    visit(shard, field, in_shard, in, true,
          [&](const StateArrays& state, std::int64_t at, std::span<const float> part) {
            context_.code(shard.chunk).codec->encode(state, field, at, part);
          });
  }

  /// Writes masters that have no history, so their moving average starts from them too.
  void start_from(const Shard& shard, std::int64_t in_shard, std::span<const float> masters) {
    write(shard, {}, in_shard, masters);
    if (shard.format.averages) write(shard, StateField::average(), in_shard, masters);
  }

  /// Reads an array that no storage has encoded.
  ZEROCORE_DETAIL_RARE void read_plain(const Place& place, DataType type, std::span<float> out) {
    auto next = out.begin();
    const auto widen = [&]<class T>(std::span<const std::byte> bytes, T) {
      const std::span values(reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T));
      for (const T value : values) *next++ = static_cast<float>(value);
    };
    inspect(place, std::ssize(out) * bytes_of(type), [&](std::span<const std::byte> bytes) {
      type == DataType::f32 ? widen(bytes, 0.0F) : type == DataType::f16 ? widen(bytes, f16{}) : widen(bytes, bf16{});
    });
  }

  /// Calls `see(std::span<const std::byte>)` on the bytes at a place, a part at a time.
  template <class See>
  void inspect(const Place& place, std::int64_t bytes, const See& see) {
    const bool staged = place.buffer->memory != Memory::host;
    const std::int64_t most = staged ? buffer_->bytes : bytes;
    for (std::int64_t at = 0; at < bytes; at += most) {
      const std::int64_t part = std::min(most, bytes - at);
      if (staged) context_.queues.copy({buffer_}, place + at, part);
      const Place seen = staged ? Place{buffer_} : place + at;
      context_.queues.order(Queue::host, *seen.buffer);
      see(std::span<const std::byte>(seen.data(), to_size(part)));
    }
  }

 private:
  /// How the buffer is laid out for a window of one shard.
  struct Plan {
    std::int64_t elements;
    std::int64_t master;
    std::int64_t moments;
    std::int64_t bytes;

    explicit Plan(const Shard& shard)
        : elements(std::min(size, shard.chunk.shard_size)),
          master(elements * shard.weight_bytes()),
          moments(master + round_up(elements * shard.format.master_bytes, alignment)),
          bytes(moments + shard.format.moments * shard.format.moment_stride(elements)) {}
  };

  ZEROCORE_DETAIL_RARE void write_plain(const Place& place, std::span<const std::byte> bytes) {
    const bool staged = place.buffer->memory != Memory::host;
    const std::int64_t most = staged ? buffer_->bytes : std::ssize(bytes);
    for (std::int64_t at = 0; at < std::ssize(bytes); at += most) {
      const std::int64_t part = std::min(most, std::ssize(bytes) - at);
      const Place written = staged ? Place{buffer_} : place + at;
      context_.queues.order(Queue::host, *written.buffer);
      std::copy_n(bytes.begin() + at, part, written.data());
      if (staged) context_.queues.copy(place + at, written, part);
    }
  }

  template <class Values, class Convert>
  void visit(const Shard& shard, StateField field, std::int64_t in_shard, Values values, bool writing,
             const Convert& convert) {
    if (shard.queue() == Queue::host) {
      return context_.queues.submit(Queue::host,
                                    {shard.weights().buffer.get(), shard.home.master.get(), shard.home.moments.get()},
                                    [&](Launch) { convert(shards_.arrays(shard), in_shard, values); });
    }
    const Plan plan(shard);
    std::byte* const base = buffer_->data;
    const StateArrays staged = shards_.arrays(shard, shard.keeps_weights() ? base : nullptr, base + plan.master,
                                              base + plan.moments, plan.elements);
    for (std::int64_t at = 0; at < std::ssize(values); at += plan.elements) {
      const Values part = values.subspan(to_size(at), to_size(std::min(plan.elements, std::ssize(values) - at)));
      if (!writing) copy_window(shard, plan, field, in_shard + at, round_up(std::ssize(part), grain), false);
      context_.queues.submit(Queue::host, {buffer_.get()}, [&](Launch) { convert(staged, 0, part); });
      if (writing) copy_window(shard, plan, field, in_shard + at, round_up(std::ssize(part), grain), true);
    }
  }

  ZEROCORE_DETAIL_RARE void copy_window(const Shard& shard, const Plan& plan, StateField field, std::int64_t at,
                                        std::int64_t elements, bool up) {
    const auto copy = [&](const Place& array, std::int64_t in_buffer, std::int64_t bytes_each, std::int64_t granule) {
      const Place state = array + at / granule * bytes_each;
      const Place staged{buffer_, in_buffer};
      context_.queues.copy(up ? state : staged, up ? staged : state, elements / granule * bytes_each);
    };
    const ChunkFormat& format = shard.format;
    if (field.is_master()) {
      if (shard.keeps_weights()) copy(shard.weights(), 0, shard.weight_bytes(), 1);
      return copy({shard.home.master}, plan.master, format.master_bytes, 1);
    }
    const Place moment{shard.home.moments, field.moment * format.moment_stride(shard.chunk.shard_size)};
    const std::int64_t in_buffer = plan.moments + field.moment * format.moment_stride(plan.elements);
    copy(moment, in_buffer, format.moment_bytes, 1);
    copy(moment + format.scales_offset(shard.chunk.shard_size), in_buffer + format.scales_offset(plan.elements),
         format.scale_bytes, format.granule);
  }

  Context& context_;
  Shards& shards_;
  Buffer buffer_;
};

}  // namespace zerocore::detail
