// What a handle's calls require of their arguments.
#pragma once

#include <zerocore/engine/context.hpp>

namespace zerocore::detail {

inline void require_own_unit(const Context& context, UnitId unit) {
  if (context.manifest.lives_on(unit, context.peers.rank())) return;
  fail<UsageError>("unit ", Quoted{context.manifest.name(unit)}, " does not live on rank ", context.peers.rank(),
                   ", so it cannot be gathered or opened there: ask holds() first, or use read()");
}

inline void require_in_unit(const Manifest& manifest, ParamId param, UnitId unit) {
  if (manifest.unit(param) == unit) return;
  fail<UsageError>("parameter ", Quoted{manifest.name(param)}, " belongs to unit ",
                   Quoted{manifest.name(manifest.unit(param))}, ", but this handle is for unit ",
                   Quoted{manifest.name(unit)}, ": gather or open the parameter's own unit");
}

inline void require_type(const Context& context, ParamId param, DataType type) {
  const DataType actual = context.layout.chunk_of(param).type;
  if (type == actual) return;
  fail<UsageError>("parameter ", Quoted{context.manifest.name(param)}, " has the type ", name_of(actual),
                   context.manifest.spec(param).keep_fp32 ? " (keep_fp32)" : "", ", but was used as ", name_of(type),
                   ": change the type in view() or add()");
}

inline void require_gradient(const Context& context, UnitId unit, ParamId param, DataType type) {
  require_in_unit(context.manifest, param, unit);
  if (!context.manifest.spec(param).trainable) {
    fail<UsageError>("parameter ", Quoted{context.manifest.name(param)},
                     " has trainable = false, so it has no gradient; use freeze() for one that may train later");
  }
  require_type(context, param, type);
}

}  // namespace zerocore::detail
