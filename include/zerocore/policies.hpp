#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include <zerocore/comm/single_rank.hpp>
#include <zerocore/device/host_device.hpp>
#include <zerocore/hook_checks.hpp>
#include <zerocore/norm/l2_norm.hpp>
#include <zerocore/numeric/half.hpp>
#include <zerocore/observer/event_observer.hpp>
#include <zerocore/placement/cpu_placement.hpp>
#include <zerocore/placement/cuda_placement.hpp>
#include <zerocore/scaler/dynamic_scale.hpp>
#include <zerocore/scaler/no_scale.hpp>
#include <zerocore/sharding/zero.hpp>
#include <zerocore/storage/fp32.hpp>
#include <zerocore/storage/split_master.hpp>
#include <zerocore/update/adam.hpp>
#include <zerocore/update/per_group.hpp>

namespace zerocore {
namespace detail {

enum class SlotKind { precision, storage, placement, sharding, scaler, norm, update, device, comm, observer };

template <SlotKind Kind, class First, class Second = void>
struct Slot {
  static constexpr SlotKind slot_kind = Kind;
  using Type = First;
  using SecondType = Second;
};

template <class T>
concept IsSlot = std::same_as<decltype(T::slot_kind), const SlotKind>;

template <class T, SlotKind Kind>
concept IsSlotOf = IsSlot<T> && T::slot_kind == Kind;

/// The slot of the same kind as `Default`, or else `Default`.
template <class Default, class... Slots>
struct Choose : Default {};
template <class Default, class First, class... Rest>
struct Choose<Default, First, Rest...>
    : std::conditional_t<IsSlotOf<First, Default::slot_kind>, First, Choose<Default, Rest...>> {};

template <SlotKind Kind, class... Slots>
inline constexpr bool at_most_once = (0 + ... + int{IsSlotOf<Slots, Kind>}) <= 1;

/// Whether a communicator can send from a device's memory.
template <class C>
concept MovesDeviceMemory = std::same_as<C, SingleRank> || C::moves_device_memory;

template <class U>
struct CheckedUpdate : CheckedRule<U> {
  static_assert(check_state_hooks<U>());
};
template <class... Rules>
struct CheckedUpdate<PerGroup<Rules...>> : CheckedUpdate<Rules>... {};

}  // namespace detail

/// The type that the model sees, and the type that gradients are summed in: that same type, or float.
template <Number Weight, Number GradientSum = float>
struct Precision : detail::Slot<detail::SlotKind::precision, Weight, GradientSum> {
  static_assert(std::same_as<GradientSum, float> || std::same_as<GradientSum, Weight>,
                "Gradients are summed in float, or in the weights' own type.");
};

/// How a chunk holds its masters and its moments. Float weights are their own masters, and take no more room.
template <MasterStorage Master, MomentStorage Moments = Fp32Moments>
struct Storage : detail::Slot<detail::SlotKind::storage, Master, Moments> {
  static_assert(detail::check_storage_hooks<Master>());
};

/// Which memory a chunk lives in.
template <PlacementPolicy P>
struct Placement : detail::Slot<detail::SlotKind::placement, P> {
  static_assert(detail::check_placement_hooks<P>());
};

/// What is sharded, and which elements a rank owns.
template <ShardStrategy S>
struct Sharding : detail::Slot<detail::SlotKind::sharding, S> {};

/// The loss scale.
template <LossScaler L>
struct Scaler : detail::Slot<detail::SlotKind::scaler, L> {
  static_assert(detail::check_scaler_hooks<L>());
};

/// How gradients become one number.
template <NormReducer N>
struct Norm : detail::Slot<detail::SlotKind::norm, N> {
  static_assert(detail::check_norm_hooks<N>());
};

/// The rule, and its Hyper: an UpdateRule, a LayerwiseRule, a MatrixRule, or a PerGroup of them.
template <class U>
struct Update : detail::Slot<detail::SlotKind::update, U> {
  static_assert(std::is_empty_v<detail::CheckedUpdate<U>>);
};

/// Where the model computes.
template <ComputeDevice D>
struct Device : detail::Slot<detail::SlotKind::device, D> {};

/// How bytes move between ranks.
template <Communicator C>
struct Comm : detail::Slot<detail::SlotKind::comm, C> {
  static_assert(detail::check_comm_hooks<C>());
};

/// Who hears of gathers, reductions, moves, updates and steps.
template <EventObserver O>
struct Observer : detail::Slot<detail::SlotKind::observer, O> {};

/// Named slots, in any order. Its member types give what each slot comes to, with the defaults filled in.
template <class... Slots>
class Policies {
  using Kind = detail::SlotKind;
  static_assert((detail::IsSlot<Slots> && ...), "Policies takes slots: write Sharding<Zero3>, not Zero3.");
  static_assert(detail::at_most_once<Kind::precision, Slots...>, "The Precision slot is given twice.");
  static_assert(detail::at_most_once<Kind::storage, Slots...>, "The Storage slot is given twice.");
  static_assert(detail::at_most_once<Kind::placement, Slots...>, "The Placement slot is given twice.");
  static_assert(detail::at_most_once<Kind::sharding, Slots...>, "The Sharding slot is given twice.");
  static_assert(detail::at_most_once<Kind::scaler, Slots...>, "The Scaler slot is given twice.");
  static_assert(detail::at_most_once<Kind::norm, Slots...>, "The Norm slot is given twice.");
  static_assert(detail::at_most_once<Kind::update, Slots...>, "The Update slot is given twice.");
  static_assert(detail::at_most_once<Kind::device, Slots...>, "The Device slot is given twice.");
  static_assert(detail::at_most_once<Kind::comm, Slots...>, "The Comm slot is given twice.");
  static_assert(detail::at_most_once<Kind::observer, Slots...>, "The Observer slot is given twice.");

  template <Kind Of, class First, class Second = void>
  using Chosen = detail::Choose<detail::Slot<Of, First, Second>, Slots...>;

 public:
  using Weight = typename Chosen<Kind::precision, bf16>::Type;
  using GradientSum = typename Chosen<Kind::precision, bf16, float>::SecondType;
  using Master =
      typename Chosen<Kind::storage, std::conditional_t<std::same_as<Weight, bf16>, SplitMaster, Fp32Master>>::Type;
  using Moments = typename Chosen<Kind::storage, void, Fp32Moments>::SecondType;
  using Device = typename Chosen<Kind::device, HostDevice>::Type;
  using Placement =
      typename Chosen<Kind::placement,
                      std::conditional_t<detail::HasOwnMemory<Device>, CudaPlacement, CpuPlacement>>::Type;
  using Sharding = typename Chosen<Kind::sharding, Zero2>::Type;
  using Scaler =
      typename Chosen<Kind::scaler, std::conditional_t<std::same_as<Weight, f16>, DynamicScale, NoScale>>::Type;
  using Norm = typename Chosen<Kind::norm, L2Norm>::Type;
  using Update = typename Chosen<Kind::update, AdamW>::Type;
  using Comm = typename Chosen<Kind::comm, SingleRank>::Type;
  using Observer = typename Chosen<Kind::observer, NoObserver>::Type;

  static_assert(detail::StoresMasterOf<Master, Weight>,
                "This master storage cannot hold weights of this precision. SplitMaster is for bf16 only, as are "
                "Split24Master and NoMaster.");
  static_assert(detail::check_device_members<Device>());
  static_assert(detail::HasOwnMemory<Device> || !detail::NeedsAccelerator<Placement>,
                "This placement needs a device with memory of its own: add Device<CudaDevice>.");
  static_assert(!detail::HasOwnMemory<Device> || detail::MovesDeviceMemory<Comm>,
                "This communicator cannot send from a GPU's memory: use Comm<NcclComm>, or for a device of your own a "
                "communicator with moves_device_memory.");
  static_assert(detail::HasOwnMemory<Device> || std::same_as<Comm, SingleRank> || !detail::MovesDeviceMemory<Comm>,
                "This communicator is for a GPU's memory: add Device<CudaDevice>.");
};

}  // namespace zerocore
