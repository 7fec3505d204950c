// The kernels that observe: they run an operator unchanged, and then report the call.
//
// An operator is observed at the lowest key that sees it whole. That is BackendSelect, below autocast, autograd,
// functorch and tensor subclasses. A composite is taken apart by autograd's keys, so it is observed on those too.
#pragma once

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <c10/util/FunctionRef.h>

#include "composites.h"
#include "plain_values.h"
#include "real_kernels.h"
#include "registration.h"

namespace tch_flops {

using Key = c10::DispatchKey;

// One operator overload that has kernels of ours.
struct Hook {
  c10::OperatorHandle handle;
  Composite composite;
  std::atomic<const void*> op{nullptr};  // Rust's
  std::atomic<SeenBy> seen_by{SeenBy::None};
  std::atomic<bool> has_user_formulas{false};
  std::vector<Key> keys{};  // where its kernels are
};

// Takes some counts' tags off this thread, so that they do not see an operator's parts.
class MutedCounts {
 public:
  explicit MutedCounts(c10::ArrayRef<uint64_t> counts) : counts_(counts) {
    for (auto count : counts_) set_tag(count, false);
  }
  MutedCounts(const MutedCounts&) = delete;
  ~MutedCounts() {
    for (auto count : counts_) set_tag(count, true);
  }

 private:
  c10::ArrayRef<uint64_t> counts_;
};

// measuring_callback.h has it. From torch 2.15 a custom operator that is written in Python goes around RecordFunction.
void measure_if_unrecorded(const c10::OperatorHandle& op, const torch::jit::Stack& stack, c10::function_ref<void()> run);

class ObservingKernel final : public c10::OperatorKernel {
 public:
  // `backend` is that of an autograd key.
  ObservingKernel(const Hook& hook, Key key, std::optional<Key> backend) : hook_(hook), key_(key), backend_(backend) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    const auto& thread_tags = count_tags();
    if (thread_tags.counts.empty() || !is_visible()) return run(op, keys, stack);
    CountTags tags = thread_tags;
    if constexpr (!kIsLinked) {
      if (tags.is_measured && key_ == Key::BackendSelect) return measure_if_unrecorded(op, *stack, [&] { observe(op, keys, stack, tags); });
    }
    observe(op, keys, stack, tags);
  }

 private:
  void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack, CountTags& tags) const {
    Arguments arguments(op, *stack);
    auto mask = mask_for_parts(hook_.composite, arguments);
    std::optional<ScopedValue<Enclosing>> around;
    if (hook_.composite != Composite::None) around.emplace(enclosing, enclosing_for(hook_.composite, arguments, mask));
    bool is_for_all = hook_.seen_by == SeenBy::All || (hook_.seen_by == SeenBy::AllOnMps && keys.has_backend(c10::BackendComponent::MPSBit));
    if (!is_for_all) keep_those_with_a_formula(tags);
    if (tags.counts.empty() || !sees_real_work(op, arguments)) return run(op, keys, stack);

    auto given = torch::jit::last(*stack, arguments.size());
    c10::SmallVector<c10::IValue, 16> kept(given.begin(), given.end());
    auto nodes = key_ == Key::BackendSelect ? nodes_made_above(arguments) : NodesMade{};
    uint64_t first_node = at::sequence_number::peek();
    if (is_for_all) {
      PartsHidden parts;
      run(op, keys, stack);
    } else {
      MutedCounts muted(tags.counts);
      run(op, keys, stack);
    }
    nodes.before += at::sequence_number::peek() - first_node;
    deliver_boxed(hook_.op, op.schema(), keys, tags, nodes, kept, torch::jit::last(*stack, op.schema().returns().size()));
  }

  // Does what the dispatcher would have done with no kernel of ours.
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    if (run_as_on_real_device(hook_.composite, op, *stack)) return;
    if (!backend_) return op.redispatchBoxed(keys & keys_below(key_), stack);
    if (!op.hasKernelForDispatchKey(*backend_)) return op.callBoxedForDispatchKey(Key::CompositeImplicitAutograd, *stack);
    // A library has given the backend a kernel since ours was registered.
    if (op.hasKernelForDispatchKey(Key::Autograd)) return op.callBoxedForDispatchKey(Key::Autograd, *stack);
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

  void keep_those_with_a_formula(CountTags& tags) const {
    auto has_no_formula = [&](uint64_t count) { return !hook_.has_user_formulas || !rust.has_user_formula(hook_.op, count); };
    tags.counts.erase(std::remove_if(tags.counts.begin(), tags.counts.end(), has_no_formula), tags.counts.end());
  }

  // On autograd's keys a wrapped tensor's shape is not that of the work which runs, so its parts are counted instead.
  bool sees_real_work(const c10::OperatorHandle& op, const Arguments& arguments) const {
    if (!backend_) return true;
    constexpr c10::DispatchKeySet kWrappers{Key::Python, Key::FuncTorchBatched, Key::FuncTorchGradWrapper};
    return !op.hasKernelForDispatchKey(*backend_) && !any_tensor(arguments, [&](const at::Tensor& tensor) { return tensor.key_set().has_any(kWrappers); });
  }

  // Autograd makes a call's node just before the call comes down here. After a write to a view it makes one more.
  static NodesMade nodes_made_above(const Arguments& arguments) {
    if (!any_tensor(arguments, makes_a_node)) return {};
    return {1, arguments.writes(0) && arguments[0].isTensor() && arguments[0].toTensor().is_view()};
  }

  template <class Test>
  static bool any_tensor(const Arguments& arguments, Test&& test) {
    bool found = false;
    for (size_t i = 0; i < arguments.size(); ++i) each_tensor(arguments[i], [&](const at::Tensor& tensor) { found = found || test(tensor); });
    return found;
  }

  const Hook& hook_;
  Key key_;
  std::optional<Key> backend_;
};

// The same on BackendSelect with no boxing, for the operators that make up most calls.
template <class Op, class Signature = typename Op::schema>
struct UnboxedKernel;
template <class Op, class Result, class... Args>
struct UnboxedKernel<Op, Result(Args...)> {
  static inline const Hook* hook = nullptr;
  static inline const c10::KernelFunction* boxed = nullptr;

  static constexpr auto kBelow = keys_below(Key::BackendSelect);

  C10_ALWAYS_INLINE static Result call(c10::DispatchKeySet keys, Args... args) {
    return TagList::is_any_alive() ? observe(keys, args...) : Redispatch<Op>::call(keys & kBelow, args...);
  }

  [[gnu::flatten]] C10_NOINLINE static Result observe(c10::DispatchKeySet keys, Args... args) {
    auto& thread_keys = c10::impl::raw_local_dispatch_key_set;
    bool has_python_formula = !kIsLinked && hook->has_user_formulas.load(std::memory_order_relaxed);
    if (C10_UNLIKELY(!is_visible(thread_keys))) return Redispatch<Op>::call(keys & kBelow, args...);
    if (C10_UNLIKELY(has_python_formula || !(has_plain_value(args) && ...))) return call_boxed(keys, args...);
    PartsHidden parts(thread_keys);
    auto result = Redispatch<Op>::call(keys & kBelow, args...);
    if (const auto& tags = count_tags(); C10_LIKELY(!tags.counts.empty())) {
      Value arguments[] = {plain_value(args)...};
      auto results = plain_results(result);
      NodesMade nodes{(argument_makes_a_node(args) || ...)};
      deliver(hook->op.load(std::memory_order_relaxed), keys, tags, nodes, {arguments, sizeof...(Args)}, {results.data(), results.size()});
    }
    return result;
  }

  C10_NOINLINE static Result call_boxed(c10::DispatchKeySet keys, Args... args) {
    return boxed->template call<Result, Args...>(hook->handle, keys, args...);
  }

  static bool argument_makes_a_node(const at::Tensor& tensor) { return makes_a_node(tensor); }
  static bool argument_makes_a_node(const std::optional<at::Tensor>& tensor) { return tensor && makes_a_node(*tensor); }
  template <class Other>
  static bool argument_makes_a_node(const Other&) {
    return false;
  }
};

template <class Op>
bool is_operator(const c10::OperatorHandle& handle) {
  return handle.operator_name().name == Op::name && handle.operator_name().overload_name == Op::overload_name;
}

// The unboxed kernel of whichever of these operators the hook is for, or else `boxed`.
template <class Op, class... Others>
c10::KernelFunction unboxed_if_one_of(const Hook& hook, const c10::KernelFunction& boxed) {
  if (is_operator<Op>(hook.handle)) {
    Redispatch<Op>::prepare(hook.handle);
    UnboxedKernel<Op>::hook = &hook;
    UnboxedKernel<Op>::boxed = new c10::KernelFunction(boxed);
    return c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(UnboxedKernel<Op>::call));
  }
  if constexpr (sizeof...(Others) > 0) return unboxed_if_one_of<Others...>(hook, boxed);
  return boxed;
}

inline c10::KernelFunction observing_kernel(const Hook& hook, Key key, std::optional<Key> backend) {
  auto boxed = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<ObservingKernel>(hook, key, backend));
  return unboxed_if_one_of<at::_ops::mm, at::_ops::bmm, at::_ops::addmm, at::_ops::_scaled_dot_product_flash_attention_for_cpu,
                           at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward>(hook, boxed);
}

}  // namespace tch_flops
