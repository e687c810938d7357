#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <zerocore/engine/state/span.hpp>
#include <zerocore/engine/state/state_fields.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// Lets a GPU update state that it does not hold. Uploads, kernels and downloads run on three streams, each on another
/// window, and the host waits for none of them.
class DeviceWindows {
 public:
  ZEROCORE_DETAIL_RARE DeviceWindows(Context& context, const WindowSizes& sizes)
      : context_(context), elements_(sizes.elements) {
    for (PerArray<Place>& window : windows_) {
      for (const Array array : all_arrays) {
        window[array] = {context.allocator.allocate(context.streams.device_memory(), MemoryKind::buffers,
                                                    sizes.bytes[array], "updating state that lives on the host")};
      }
    }
  }

  /// Calls `launch` on copies of a span's windows, whose sum has this type.
  void pass(const Span& home, DataType sum_type, FunctionRef<void(const Span&)> launch) {
    const Shard& shard = *home.shard;
    // Work on one buffer runs in order, so without views each upload would wait for the download before it.
    const Span source = viewed(home), target = viewed(home);
    for (std::int64_t at = home.begin; at < home.end; at += elements_) {
      Span window{&shard,
                  at,
                  std::min(elements_, shard.chunk.shard_size),
                  at,
                  std::min(at + elements_, home.end),
                  windows_[turn_++ % windows_.size()]};
      if (shard.chunk.weights_resident() && !shard.has_copy_of_weights())
        window.places[Array::weights] = home.weights_at(at);
      if (!shard.keeps_weights()) window.places[Array::weights] = {};

      context_.copy(shard.chunk, window.sum_at(at, sum_type), source.sum_at(at, sum_type),
                    round_up(window.end - at, element_alignment) * bytes_of(sum_type));
      copy(window, source, true);
      launch(window);
      copy(window, target, false);
    }
  }

 private:
  static Span viewed(Span span) {
    for (Place& place : span.places) {
      if (place.buffer) place.buffer = view_of(place.buffer);
    }
    return span;
  }

  void copy(const Span& window, const Span& home, bool up) {
    for (const StateField field : fields_in(home.shard->format)) {
      window.pair_with(home, field, [&](const Place& here, const Place& there, std::int64_t bytes) {
        context_.copy(home.shard->chunk, up ? here : there, up ? there : here, bytes);
      });
    }
  }

  Context& context_;
  std::int64_t elements_;
  std::array<PerArray<Place>, device_window_count> windows_;
  std::size_t turn_ = 0;
};

}  // namespace zerocore::detail
