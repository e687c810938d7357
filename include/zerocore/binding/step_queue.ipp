#pragma once

#include <zerocore/engine/queue/step_graphs.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_RARE_CORE std::shared_ptr<StepQueue> make_step_queue(Engine& engine, StreamControl& control) {
  return can_queue_steps(engine) ? std::make_shared<StepGraphs>(engine, control) : nullptr;
}

}  // namespace zerocore::detail
