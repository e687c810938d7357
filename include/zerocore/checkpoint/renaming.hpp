#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/options.hpp>
#include <zerocore/core/core.hpp>
#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/model/adapter_hooks.hpp>

namespace zerocore::detail::checkpoint {

/// For each parameter, its distinct names in files of weights.
using TensorNames = std::vector<std::vector<std::string>>;

/// Called outside the engine, so that a hook that throws leaves the optimizer usable.
inline TensorNames tensor_names(const Manifest& manifest, const Rename& rename) {
  TensorNames names(manifest.parameter_count());
  for (std::size_t p = 0; p < names.size(); ++p) {
    const auto add = [&](const std::string& own) {
      std::string name = rename ? rename(own) : own;
      if (!name.empty() && std::ranges::count(names[p], name) == 0) names[p].push_back(std::move(name));
    };
    add(manifest.name(ParamId(p)));
    std::ranges::for_each(manifest.aliases(ParamId(p)), add);
  }
  return names;
}

/// The model's buffers, under their names in the files. A hook that knows only the parameters may throw for a buffer,
/// which then keeps its own name.
inline std::vector<ModelBuffer> renamed_buffers(const Core& core, bool wanted, const Rename& rename) {
  if (!wanted) return {};
  std::vector<ModelBuffer> buffers = core.model_buffers();
  for (ModelBuffer& buffer : buffers) {
    try {
      if (rename) buffer.name = rename(buffer.name);
    } catch (const std::exception&) {
      continue;
    }
  }
  std::erase_if(buffers, [](const ModelBuffer& buffer) { return buffer.name.empty(); });
  return buffers;
}

inline void require_same_names(Core& core, const TensorNames& names) {
  core.peers().require_same(
      [&](Fingerprint& fingerprint) {
        for (std::size_t p = 0; p < names.size(); ++p) {
          const std::string& own = core.manifest().name(ParamId(p));
          for (const std::string& name : names[p]) fingerprint.add({"'", own, "' is renamed to '", name, "'"});
          fingerprint.add({"'", own, "' has no further name"});
        }
      },
      "Give the same rename hook on all ranks");
}

}  // namespace zerocore::detail::checkpoint
