#pragma once

#include <c10/core/DeviceGuard.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/model/model.hpp>
#include <zerocore/torch/attachment.hpp>
#include <zerocore/torch/buffer_types.hpp>
#include <zerocore/torch/cpp_module.hpp>
#include <zerocore/torch/shared_buffers.hpp>

namespace zerocore {

/// A torch::nn::Module as a Model. The module must outlive it, and it must outlive its optimizer.
///
/// Each parameter, or part, starts from the module of the lowest rank that holds it. While an optimizer lives, the
/// module's parameters are views of that optimizer's weights, in its precision. After that they own their last values
/// again, in their first type; but see `restore_module`.
class TorchModel {
 public:
  explicit TorchModel(torch::nn::Module& module, TorchOptions options = {})
      : own_module_(std::in_place, module), module_(*own_module_), options_(std::move(options)) {}

  /// For a binding to another language.
  TorchModel(detail::libtorch::Frontend& module, TorchOptions options)
      : module_(module), options_(std::move(options)) {}

  TorchModel(const TorchModel&) = delete;
  TorchModel& operator=(const TorchModel&) = delete;

  /// The loss times the loss scale, for `scale(loss).backward()`. Where the scale is 1, `loss.backward()` does the
  /// same. Either is one pass, and if it throws after its first gradient, the step is discarded.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) { return attachment("scale()").scale(loss); }

  /// Stands in for `loss.backward()`: one pass, with the loss scale applied. If it throws, the step is discarded.
  /// It trains this module only: the gradients of other TorchModels that the loss has come through are dropped.
  void backward(const at::Tensor& loss, bool retain_graph = false) {
    buffer_watch_.reset();
    attachment("backward()").backward(loss, retain_graph);
  }

  /// Collective, after which the module owns a copy of the masters and has no more to do with the optimizer. On several
  /// ranks at stage 3, the blocks' weights go with the optimizer unless this is called, and touching them throws.
  void restore_module() {
    attachment("restore_module()").give_back_masters();
    attachment_.reset();
    buffer_watch_.reset();
  }

  /// This rank's buffers, such as running means, for SaveOptions::user_data.
  [[nodiscard]] std::vector<std::byte> save_buffers() const {
    return detail::libtorch::save_buffers(module_.buffers());
  }

  /// Throws a CheckpointError, and changes nothing, unless names and shapes match.
  void load_buffers(std::span<const std::byte> bytes) { detail::libtorch::load_buffers(module_.buffers(), bytes); }

  /// `device<CudaDevice>()` gives the optimizer the module's GPU, and the stream that LibTorch is now using on it.
  /// Without it, training has to be on the default stream.
  template <class Device>
  [[nodiscard]] Device device() {
    const c10::DeviceGuard current(device_of(detail::libtorch::Survey(module_)));
    stream_ = detail::libtorch::current_stream(current.current_device());
    return Device({.stream = static_cast<decltype(Device::Options::stream)>(stream_->native_handle())});
  }

  /// The same for an AnyOptimizer: the cudaStream_t for Config::stream. The module's GPU must be the current one.
  [[nodiscard]] void* stream() {
    const c10::Device device = device_of(detail::libtorch::Survey(module_));
    if (!device.is_cuda()) return nullptr;
    return stream_.emplace(detail::libtorch::current_stream(device)).native_handle();
  }

  // The rest is for the optimizer. See ModelTraits.

  void describe(Manifest& manifest) {
    if (has_optimizer_) throw UsageError("this TorchModel has an optimizer already: destroy that one first");
    blocks_ = survey_.emplace(module_).describe(manifest, options_);
    flat_param_ = {};
    cuts_.clear();
    for (std::size_t index = 0; index < manifest.parameter_count(); ++index)
      cuts_.emplace_back(interleaving(manifest, ParamId(index)), manifest.spec(ParamId(index)).part.index);
  }

  void initialize(ParamId param, std::int64_t offset, std::span<float> out) {
    const detail::libtorch::OrdinaryMode ordinary;
    // Flattening may copy, so it is done once for each parameter and not for each of its parts.
    if (std::exchange(flat_param_, param) != param)
      flat_ = survey_->entries()[param.index()].tensor.detach().reshape(-1);
    const auto& [cut, part] = cuts_[param.index()];
    at::from_blob(out.data(), {std::ssize(out)}).copy_(flat_.narrow(0, cut.before(part, offset), std::ssize(out)));
  }

  void attached(const OptimizerRef& optimizer) {
    has_optimizer_ = true;
    flat_.reset();
    const c10::Device device = device_of(*survey_);
    if (device.is_cuda() != (optimizer->device_memory() == Memory::device)) {
      detail::fail<UsageError>("the module is on ", device, ", but the optimizer's weights are in ",
                               to_string(optimizer->device_memory()),
                               " memory: choose the CUDA device for a module on a GPU, and only then");
    }
    std::vector<detail::libtorch::Parameter> parameters;
    for (const auto& entry : survey_->entries())
      parameters.emplace_back(entry.names.front(), entry.tensor, options_.copy_on_write, module_.advice());
    attachment_.emplace(optimizer, module_, stream_.value_or(c10::Stream(c10::Stream::DEFAULT, device)),
                        std::move(parameters));
    attachment_->bind(blocks_);

    detail::Core& core = detail::core_of(*optimizer);
    const auto buffers = [this] { return detail::libtorch::shared_buffers(module_.buffers(), options_); };
    const auto spread = [this, &core](bool with_owners) {
      if (options_.owners)
        detail::libtorch::spread_owned_buffers(core.peers(), module_.buffers(), options_, with_owners);
    };
    core.set_hooks({[this] { return attachment_ && attachment_->edits().pending(); },
                    [this] { attachment("step()").edits().settle(); }, buffers, [spread] { spread(false); }});
    spread(true);
    // Under tensor parallelism a buffer may be cut too.
    if (optimizer->ranks() > 1 && !options_.part) detail::libtorch::copy_buffers_from_rank_0(core.peers(), buffers());
    if (own_module_ && core.policies().precision != detail::DataType::f32)
      buffer_watch_ = detail::libtorch::BufferTypeWatch::begin(module_.buffers());
  }

  void detaching() noexcept {
    if (attachment_) attachment_->give_back_weights();
    attachment_.reset();
    buffer_watch_.reset();
    stream_.reset();
    has_optimizer_ = false;
  }

  void weights_arrived(const Weights& weights) {
    if (attachment_) attachment_->weights_arrived(weights);
  }

  void weights_left(UnitId unit) {
    if (attachment_) attachment_->weights_left(unit);
  }

  void weights_changing() {
    if (attachment_ && detail::core_of(attachment_->optimizer()).is_prepared()) buffer_watch_.reset();
    if (attachment_) attachment_->weights_changing();
  }

 private:
  static c10::Device device_of(const detail::libtorch::Survey& survey) {
    if (survey.entries().empty()) throw UsageError("the module has no floating-point parameters");
    return survey.entries().front().tensor.device();
  }

  detail::libtorch::Attachment& attachment(const char* call) {
    if (attachment_) return *attachment_;
    detail::fail<UsageError>(call, " was called on a TorchModel that has no optimizer, or has restored its module");
  }

  std::optional<detail::libtorch::CppModule> own_module_;
  detail::libtorch::Frontend& module_;
  TorchOptions options_;
  std::optional<c10::Stream> stream_;
  std::optional<detail::libtorch::Survey> survey_;
  std::vector<detail::libtorch::Block*> blocks_;
  std::vector<std::pair<detail::Interleaving, int>> cuts_;  ///< For each parameter, with this rank's part.
  ParamId flat_param_;
  at::Tensor flat_;
  bool has_optimizer_ = false;
  std::optional<detail::libtorch::Attachment> attachment_;
  std::shared_ptr<detail::libtorch::BufferTypeWatch> buffer_watch_;  ///< Until the first backward() or step.
};

static_assert(Model<TorchModel>);

}  // namespace zerocore
