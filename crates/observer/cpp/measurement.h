// Measures one call, for the counts that want time or memory.
//
// Each build has its own way to hear of every call, and of the calls inside it. This measures the outermost one that
// runs as it stands: not a composite, and not one that is yet to be cast or unwrapped.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <chrono>

#include "arguments.h"
#include "deliver.h"
#include "device_timer.h"
#include "marks.h"
#include "operator_facts.h"

namespace tch_flops {
namespace {

using Clock = std::chrono::steady_clock;
using Stack = c10::ArrayRef<c10::IValue>;

// A boxed call shows its caller's whole stack.
Stack top_of(Stack stack, size_t values) { return stack.slice(stack.size() - std::min(stack.size(), values)); }

// A call's arguments or results are either a stack, or pointers that are null for what is no tensor.
using tch_flops::each_tensor;
template <class Visit>
void each_tensor(const at::Tensor* tensor, Visit&& visit) {
  if (tensor && tensor->defined()) visit(*tensor);
}

std::optional<c10::Device> device_in(const c10::IValue& value) { return value.isDevice() ? std::optional(value.toDevice()) : std::nullopt; }
std::optional<c10::Device> device_in(const at::Tensor*) { return std::nullopt; }

// A boxed call takes its arguments off the stack. An unboxed call's are its caller's until it returns.
using HeldTensor = c10::MaybeOwned<at::Tensor>;
HeldTensor hold(const at::Tensor& tensor, const c10::IValue&) { return HeldTensor::owned(std::in_place, tensor); }
HeldTensor hold(const at::Tensor& tensor, const at::Tensor*) { return HeldTensor::borrowed(tensor); }

int64_t dispatch_modes() { return kIsLinked ? 0 : c10::impl::TorchDispatchModeTLS::stack_len(); }

bool is_faking() { return !kIsLinked && c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value(); }

bool has_shapes_alone(const at::Tensor& tensor) {
  const auto* storage = storage_of(tensor);
  return storage && storage->device_type() == at::kMeta;
}

// A DTensor or one of functorch's tensors stands for others, which the operator will be called with.
bool is_wrapper(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kOfFunctorch{Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Functionalize};
  return tensor.key_set().has_any(kOfFunctorch) || (tensor.key_set().has(Key::Python) && !(is_faking() && has_shapes_alone(tensor)));
}

// One thread's measured call, between its start and its end.
class Measurement {
 public:
  static Measurement& of_this_thread() {
    thread_local Measurement measurement;
    return measurement;
  }

  // A `thread_local!` of the user's may run operators after this.
  ~Measurement() { has_ended_ = true; }
  static bool has_ended() { return has_ended_; }

  FactsCache facts_cache;

  // `call` is an address that tells the call from those inside it. True if the calls inside it need not be heard of.
  template <class Value>
  bool start(const void* call, const OperatorFacts& facts, c10::ArrayRef<Value> arguments) {
    if (call_ || !is_visible()) return false;
    // torch works out a DTensor's shapes by running the operator on fake tensors.
    if (call_on_wrappers_ && !was_faking_ && is_faking()) return false;
    if (is_called_again(facts, arguments)) return false;
    if (!keep_arguments(facts, arguments)) {
      if (!call_on_wrappers_) std::tie(call_on_wrappers_, was_faking_) = std::pair(call, is_faking());
      clear();
      return false;
    }
    call_ = call;
    facts_ = &facts;
    first_node_ = at::sequence_number::peek();
    bool leaves_only_results = !may_leave_tensors_alive(facts);
    if (facts.rust_side.has_device_work && device_ && !is_on_shapes_alone_ && has_tag(TagKind::Time)) timer_ = DeviceTimer::start(*device_);
    started_ = Clock::now();
    return leaves_only_results;
  }

  // A call that threw has no results.
  template <class Value>
  void end(const void* call, const OperatorFacts& facts, c10::ArrayRef<Value> results) {
    if (call == call_) return finish(results, Clock::now());
    if (call == call_on_wrappers_) call_on_wrappers_ = nullptr;
    if (call_) note_inner_results(facts, results);
  }

  // Null if the range's end does not matter.
  const OperatorFacts* facts_at_end(const at::RecordFunction& range) {
    if (&range == call_) return facts_;
    return call_ || call_on_wrappers_ ? facts_cache.find(range) : nullptr;
  }

  // `op` will not run its kernel, so it is no call.
  void cancel(const c10::OperatorHandle& op) {
    if (call_ && facts_ == facts_cache.find(op)) clear();
  }

  void clear() {
    if (timer_) timer_->give_back();
    call_ = nullptr;
    timer_ = nullptr;
    device_.reset();
    is_on_shapes_alone_ = false;
    arguments_.clear();
    made_inside_.clear();
    uses_.clear();
  }

 private:
  struct Argument {
    HeldTensor tensor;
    // Read before the call. A fake tensor asks Python, which must not run while the call's exception is on its way.
    c10::Device device;
    TensorUse::Access access;
    // Before the call, which may resize it.
    const c10::StorageImpl* storage;
    std::optional<int64_t> storage_bytes;
  };

  // Whether this call will come by again, or its parts will, in the form in which it runs.
  template <class Value>
  static bool is_called_again(const OperatorFacts& facts, c10::ArrayRef<Value> arguments) {
    auto modes = dispatch_modes();
    if (modes > 0 && modes > int64_t(is_faking())) return true;
    // With no autograd to take a composite apart, a fake mode answers it whole.
    if (facts.is_composite) return modes == 0 || !c10::InferenceMode::is_enabled();
    auto active_casts = facts.autocast_keys - c10::impl::tls_local_dispatch_key_set().excluded_;
    if (active_casts.empty()) return false;
    bool is_cast = false;
    for (const auto& argument : arguments) each_tensor(argument, [&](const at::Tensor& tensor) { is_cast |= !(tensor.key_set() & active_casts).empty(); });
    return is_cast;
  }

  // Autograd copies what a write in place would destroy, a hook may save anything, and so may a library's operator.
  static bool may_leave_tensors_alive(const OperatorFacts& facts) {
    if (!facts.is_libtorchs) return true;
    return c10::GradMode::is_enabled() && (facts.writes_any || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty());
  }

  // False if one is a wrapper.
  template <class Value>
  bool keep_arguments(const OperatorFacts& facts, c10::ArrayRef<Value> arguments) {
    ScopedValue hidden(is_hidden, true);
    bool has_wrapper = false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (auto device = device_in(arguments[i])) note_device(*device);
      each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        has_wrapper = has_wrapper || is_wrapper(tensor);
        if (has_wrapper) return;
        is_on_shapes_alone_ |= has_shapes_alone(tensor);
        auto device = tensor.device();
        note_device(device);
        // A view's argument matters only if it is a named weight, which Python has none of.
        if (!kIsLinked && facts.rust_side.only_views) return;
        auto access = facts.writes[i] ? TensorUse::Written : i == 0 ? TensorUse::ReadFirst : TensorUse::Read;
        const auto* storage = facts.writes[i] ? storage_of(tensor) : nullptr;
        arguments_.push_back({hold(tensor, arguments[i]), device, access, storage, storage ? storage->sym_nbytes().maybe_as_int() : std::nullopt});
      });
    }
    is_on_shapes_alone_ |= is_faking();
    return !has_wrapper;
  }

  void note_device(c10::Device device) {
    is_on_shapes_alone_ |= device.is_meta();
    if (!device_ && !device.is_cpu() && !device.is_meta()) device_ = device;
  }

  // Some tensors outlive the call that made them without being its results, as a copy that autograd saves does.
  template <class Value>
  C10_NOINLINE void note_inner_results(const OperatorFacts& facts, c10::ArrayRef<Value> results) {
    if (facts.is_composite || !facts.makes_its_results) return;
    for (const auto& result : results) {
      each_tensor(result, [&](const at::Tensor& tensor) {
        if (storage_of(tensor) && !is_wrapper(tensor)) made_inside_.push_back(tensor.storage().getWeakStorageImpl());
      });
    }
  }

  template <class Value>
  void finish(c10::ArrayRef<Value> results, Clock::time_point ended) {
    if (timer_) timer_->stop();
    ScopedValue hidden(is_hidden, true);
    facts_->rust_side.only_views ? add_viewed() : add_uses(results);
    CountTags tags;
    // A device that runs behind the host has spent nothing on a call that gave it no work.
    uint64_t nanoseconds = device_ ? 0 : std::chrono::nanoseconds(ended - started_).count();
    MeasuredCall call{facts_->rust_side.op, {uses_.data(), uses_.size()}, {tags.counts.data(), tags.counts.size()}, context_of(tags),
                      first_node_, nanoseconds, std::exchange(timer_, nullptr), c10::GradMode::is_enabled(), is_on_shapes_alone_};
    rust.measured(&call);
    clear();
  }

  void add_viewed() {
    for (const auto& viewed : arguments_) uses_.push_back({&*viewed.tensor, nullptr, 0, 0, viewed.device.type(), viewed.device.index(), viewed.access, false, is_marked(*viewed.tensor)});
  }

  template <class Value>
  void add_uses(c10::ArrayRef<Value> results) {
    for (const auto& argument : arguments_) {
      add_use(*argument.tensor, argument.device, argument.access);
      if (argument.storage_bytes && !uses_.empty() && uses_.back().storage == argument.storage) uses_.back().storage_bytes = *argument.storage_bytes;
    }
    for (const auto& result : results) {
      each_tensor(result, [&](const at::Tensor& tensor) { add_use(tensor, tensor.device(), TensorUse::Returned); });
    }
    if (!made_inside_.empty()) add_those_left_alive();
  }

  C10_NOINLINE void add_those_left_alive() {
    auto living = std::remove_if(made_inside_.begin(), made_inside_.end(), [](const auto& weak) { return weak.expired(); });
    for (auto weak = made_inside_.begin(); weak != living; ++weak) {
      const auto* storage = weak->_unsafe_get_target();
      auto bytes = storage->sym_nbytes().maybe_as_int();
      auto is_it = [&](const TensorUse& use) { return use.storage == storage; };
      if (!bytes || std::any_of(uses_.begin(), uses_.end(), is_it)) continue;
      // A fake tensor's storage does not know the device that it stands for.
      bool is_fake = storage->device_type() == at::kMeta && !uses_.empty();
      auto device = is_fake ? c10::Device(uses_.back().device_type, uses_.back().device_index) : storage->device();
      uses_.push_back({nullptr, storage, uint64_t(*bytes), 0, device.type(), device.index(), TensorUse::LeftAlive, false, false});
    }
  }

  [[gnu::flatten]] C10_NOINLINE void add_use(const at::Tensor& tensor, c10::Device device, TensorUse::Access access) {
    const auto* impl = tensor.unsafeGetTensorImpl();
    constexpr c10::DispatchKeySet kWithNoMemory{Key::ZeroTensor, Key::FuncTorchBatched, Key::FuncTorchGradWrapper};
    if (impl->is_wrapped_number() || impl->has_symbolic_sizes_strides() || impl->key_set().has_any(kWithNoMemory)) return;
    const auto* storage = storage_of(tensor);
    if (!storage) return;
    const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(base_of(tensor).unsafeGetTensorImpl()->autograd_meta());
    bool is_trainable_leaf = meta && meta->requires_grad_ && !meta->grad_fn_;
    uint64_t bytes = tensor.is_nested() ? storage->nbytes() : distinct_elements(tensor) * tensor.itemsize();
    uses_.push_back({&tensor, storage, storage->nbytes(), bytes, device.type(), device.index(), access, is_trainable_leaf, is_marked(tensor)});
  }

  // An expanded dimension has one element in memory.
  static uint64_t distinct_elements(const at::Tensor& tensor) {
    auto sizes = tensor.sizes(), strides = tensor.strides();
    uint64_t elements = 1;
    for (size_t i = 0; i < sizes.size(); ++i) elements *= strides[i] == 0 ? std::min<int64_t>(sizes[i], 1) : sizes[i];
    return elements;
  }

  static inline thread_local bool has_ended_ = false;
  const void* call_ = nullptr;
  const OperatorFacts* facts_ = nullptr;
  // The outermost call on wrappers, and whether it began under a fake mode.
  const void* call_on_wrappers_ = nullptr;
  bool was_faking_ = false;

  // They are let go when the call ends, as its caller's are.
  std::vector<Argument> arguments_;
  std::vector<WeakStorage> made_inside_;
  std::vector<TensorUse> uses_;
  std::optional<c10::Device> device_;  // one that runs behind the host
  bool is_on_shapes_alone_ = false;
  uint64_t first_node_ = 0;
  DeviceTimer* timer_ = nullptr;
  Clock::time_point started_;
};

// A thread that is ending has no `Measurement` any more.
template <class Step>
void on_this_thread(Step&& step) {
  if (Measurement::has_ended()) return;
  auto& measurement = Measurement::of_this_thread();
  if (!observing([&] { step(measurement); })) measurement.clear();
}

// Measures a call for as long as it lives. If `ends_with` is never called, the call has thrown.
class MeasuredScope {
 public:
  template <class Value>
  [[gnu::flatten]] C10_NOINLINE MeasuredScope(const OperatorFacts& facts, c10::ArrayRef<Value> arguments) : facts_(facts) {
    on_this_thread([&](auto& measurement) { leaves_only_results = measurement.start(this, facts, arguments); });
  }
  MeasuredScope(const MeasuredScope&) = delete;
  ~MeasuredScope() {
    if (C10_UNLIKELY(!has_ended_)) ends_with(Stack());
  }

  template <class Value>
  [[gnu::flatten]] C10_NOINLINE void ends_with(c10::ArrayRef<Value> results) {
    has_ended_ = true;
    on_this_thread([&](auto& measurement) { measurement.end(this, facts_, results); });
  }

  bool leaves_only_results = false;

 private:
  const OperatorFacts& facts_;
  bool has_ended_ = false;
};

// Null if they cannot be worked out. The counts are then told of the failure.
template <class Operator>
const OperatorFacts* find_facts(const Operator& op) {
  const OperatorFacts* facts = nullptr;
  on_this_thread([&](auto& measurement) { facts = measurement.facts_cache.find(op); });
  return facts;
}

}  // namespace
}  // namespace tch_flops
