// Brings the code for steps that are decided in the stream into a program that has a CudaDevice.
#pragma once

#include <memory>

#include <zerocore/binding/stream_control.hpp>
#include <zerocore/linkage.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_CORE std::shared_ptr<StepQueue> make_step_queue(Engine& engine, StreamControl& control);

}  // namespace zerocore::detail

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/binding/step_queue.ipp>
#endif
