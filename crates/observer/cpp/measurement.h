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
#include "tensor_uses.h"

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

// Such a tensor is no wrapper and has data, and reading it runs no Python.
bool is_plain_cpu(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kSpecial{Key::Python, Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Functionalize};
  return tensor.key_set().has_all(c10::DispatchKeySet(Key::CPU)) && !tensor.key_set().has_any(kSpecial) && tensor.is_cpu();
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
    const auto& thread_keys = c10::impl::raw_local_dispatch_key_set;
    if (C10_UNLIKELY(call_ || !is_visible(thread_keys))) return false;
    // torch works out a DTensor's shapes by running the operator on fake tensors.
    if (C10_UNLIKELY(call_on_wrappers_) && !was_faking_ && is_faking()) return false;
    if (C10_UNLIKELY(is_called_again(facts, arguments, thread_keys.excluded()))) return false;
    if (C10_UNLIKELY(!add_arguments(facts, arguments))) {
      pass_over_wrappers(call);
      return false;
    }
    call_ = call;
    facts_ = &facts;
    first_node_ = at::sequence_number::peek();
    is_grad_enabled_ = c10::GradMode::is_enabled();
    bool leaves_only_results = !may_leave_tensors_alive(facts);
    if (C10_UNLIKELY(device_)) start_device_timer();
    started_ = Clock::now();
    return leaves_only_results;
  }

  // A call that threw has no results.
  template <class Value>
  void end(const void* call, const OperatorFacts& facts, c10::ArrayRef<Value> results) {
    if (C10_LIKELY(call == call_)) return finish(results, Clock::now());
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
    if (C10_UNLIKELY(timer_)) timer_->give_back();
    call_ = nullptr;
    timer_ = nullptr;
    device_.reset();
    is_on_shapes_alone_ = false;
    uses_.clear();
  }

 private:
  // Whether this call will come by again, or its parts will, in the form in which it runs.
  template <class Value>
  static bool is_called_again(const OperatorFacts& facts, c10::ArrayRef<Value> arguments, c10::DispatchKeySet excluded) {
    auto modes = dispatch_modes();
    if (modes > 0 && modes > int64_t(is_faking())) return true;
    // With no autograd to take a composite apart, a fake mode answers it whole.
    if (facts.is_composite) return modes == 0 || !c10::InferenceMode::is_enabled();
    auto active_casts = facts.autocast_keys - excluded;
    if (C10_LIKELY(active_casts.empty())) return false;
    bool is_cast = false;
    for (const auto& argument : arguments) each_tensor(argument, [&](const at::Tensor& tensor) { is_cast |= !(tensor.key_set() & active_casts).empty(); });
    return is_cast;
  }

  // Autograd copies what a write in place would destroy, a hook may save anything, and so may a library's operator.
  bool may_leave_tensors_alive(const OperatorFacts& facts) const {
    if (!facts.is_libtorchs) return true;
    return is_grad_enabled_ && (facts.writes_any || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty());
  }

  // False if one is a wrapper.
  template <class Value>
  bool add_arguments(const OperatorFacts& facts, c10::ArrayRef<Value> arguments) {
    bool has_wrapper = false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (auto device = device_in(arguments[i])) note_device(*device);
      auto access = facts.writes_any && facts.writes[i] ? TensorUse::Written : i == 0 ? TensorUse::ReadFirst : TensorUse::Read;
      each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        constexpr bool kIsBoxed = std::is_same_v<Value, c10::IValue>;
        if (C10_LIKELY(is_plain_cpu(tensor))) return add_argument(facts, tensor, at::kCPU, access, kIsBoxed);
        has_wrapper = has_wrapper || !add_other_argument(facts, tensor, access, kIsBoxed);
      });
    }
    is_on_shapes_alone_ |= is_faking();
    return !has_wrapper;
  }

  // False if it is a wrapper.
  C10_NOINLINE bool add_other_argument(const OperatorFacts& facts, const at::Tensor& tensor, TensorUse::Access access, bool is_boxed) {
    ScopedValue hidden(is_hidden, true);
    if (is_wrapper(tensor)) return false;
    is_on_shapes_alone_ |= has_shapes_alone(tensor);
    auto device = tensor.device();
    note_device(device);
    add_argument(facts, tensor, device, access, is_boxed);
    return true;
  }

  C10_ALWAYS_INLINE void add_argument(const OperatorFacts& facts, const at::Tensor& tensor, c10::Device device, TensorUse::Access access, bool is_boxed) {
    // A view's argument matters only if it is a named weight, which Python has none of.
    if (!kIsLinked && facts.rust_side.only_views) return;
    uses_.add(is_boxed ? uses_.hold(tensor) : tensor, device, access);
  }

  void note_device(c10::Device device) {
    is_on_shapes_alone_ |= device.is_meta();
    if (!device_ && !device.is_cpu() && !device.is_meta()) device_ = device;
  }

  C10_NOINLINE void pass_over_wrappers(const void* call) {
    if (!call_on_wrappers_) std::tie(call_on_wrappers_, was_faking_) = std::pair(call, is_faking());
    clear();
  }

  C10_NOINLINE void start_device_timer() {
    if (facts_->rust_side.has_device_work && !is_on_shapes_alone_ && has_tag(TagKind::Time)) timer_ = DeviceTimer::start(*device_);
  }

  template <class Value>
  C10_NOINLINE void note_inner_results(const OperatorFacts& facts, c10::ArrayRef<Value> results) {
    if (facts.is_composite || !facts.makes_its_results) return;
    for (const auto& result : results) {
      each_tensor(result, [&](const at::Tensor& tensor) {
        if (storage_of(tensor) && !is_wrapper(tensor)) uses_.note_made_inside(tensor);
      });
    }
  }

  template <class Value>
  void finish(c10::ArrayRef<Value> results, Clock::time_point ended) {
    if (C10_UNLIKELY(timer_)) timer_->stop();
    ScopedValue hidden(is_hidden, true);
    if (!facts_->rust_side.only_views) add_results(results);
    const auto& tags = count_tags();
    // A device that runs behind the host has spent nothing on a call that gave it no work.
    uint64_t nanoseconds = device_ ? 0 : std::chrono::nanoseconds(ended - started_).count();
    MeasuredCall call{facts_->rust_side.op, uses_.slice(), {tags.counts.data(), tags.counts.size()}, context_of(tags),
                      first_node_, nanoseconds, std::exchange(timer_, nullptr), is_grad_enabled_, is_on_shapes_alone_};
    rust.measured(&call);
    clear();
  }

  template <class Value>
  void add_results(c10::ArrayRef<Value> results) {
    for (const auto& result : results) {
      each_tensor(result, [&](const at::Tensor& tensor) { uses_.add(tensor, tensor.device(), TensorUse::Returned); });
    }
    uses_.read_memory();
  }

  static inline thread_local bool has_ended_ = false;
  const void* call_ = nullptr;
  const OperatorFacts* facts_ = nullptr;
  // The outermost call on wrappers, and whether it began under a fake mode.
  const void* call_on_wrappers_ = nullptr;
  bool was_faking_ = false;

  std::optional<c10::Device> device_;  // one that runs behind the host
  bool is_on_shapes_alone_ = false, is_grad_enabled_ = false;
  uint64_t first_node_ = 0;
  DeviceTimer* timer_ = nullptr;
  Clock::time_point started_;
  TensorUses uses_;
};

// A thread that is ending has no `Measurement` any more.
template <class Step>
void on_this_thread(Step&& step) {
  if (Measurement::has_ended()) return;
  auto& measurement = Measurement::of_this_thread();
  if (!observing([&] { step(measurement); })) measurement.clear();
}

// These two are not inlined, so that the kernels of all operators share their code.
template <class Value>
[[gnu::flatten, gnu::noinline]] bool start_measuring(const void* call, const OperatorFacts& facts, c10::ArrayRef<Value> arguments) noexcept {
  bool leaves_only_results = false;
  on_this_thread([&](auto& measurement) { leaves_only_results = measurement.start(call, facts, arguments); });
  return leaves_only_results;
}

template <class Value>
[[gnu::flatten, gnu::noinline]] void end_measuring(const void* call, const OperatorFacts& facts, c10::ArrayRef<Value> results) noexcept {
  on_this_thread([&](auto& measurement) { measurement.end(call, facts, results); });
}

// Measures a call for as long as it lives. If `ends_with` is never called, the call has thrown.
class MeasuredScope {
 public:
  template <class Value>
  MeasuredScope(const OperatorFacts& facts, c10::ArrayRef<Value> arguments) : facts_(facts) {
    leaves_only_results = start_measuring(this, facts, arguments);
  }
  MeasuredScope(const MeasuredScope&) = delete;
  ~MeasuredScope() {
    if (C10_UNLIKELY(!has_ended_)) ends_with(Stack());
  }

  template <class Value>
  void ends_with(c10::ArrayRef<Value> results) {
    has_ended_ = true;
    end_measuring(this, facts_, results);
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
