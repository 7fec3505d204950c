// The kernels that follow weights through the operators that compute with them. They tell Rust what each call read and
// made, and the rule is in the core's origin_rule.rs.
//
// They are on a key that only marked tensors have, so an operator on activations never comes here. A model that uses
// its weights as they are brings only its norms and its biases, which take a shortcut.
#pragma once

#include <ATen/Operators.h>
#include <torch/csrc/autograd/graph_task.h>

#include "kernels.h"
#include "marks.h"

namespace tch_flops {

constexpr auto kBelowWeights = keys_below(kWeightKey);

inline bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

class FollowingKernel final : public c10::OperatorKernel {
 public:
  FollowingKernel(Key key, Combination combination) : below_(keys_below(key)), combination_(combination) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    // Backward and recompute are placed by their forward.
    if (!is_visible() || torch::autograd::get_current_graph_task_id() != -1) return op.redispatchBoxed(keys & below_, stack);
    const auto& schema = op.schema();
    Tensors inputs, changed, results;
    auto arguments = torch::jit::last(*stack, schema.arguments().size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const auto& declared = schema.arguments()[i];
      if (declared.is_out()) continue;
      inputs.add(arguments[i]);
      if (is_written(declared)) changed.add(arguments[i]);
    }
    {
      c10::impl::ExcludeDispatchKeyGuard parts_are_not_followed(kWeightKey);
      op.redispatchBoxed(keys & below_, stack);
    }
    for (const auto& result : torch::jit::last(*stack, schema.returns().size())) results.add(result);
    FollowedCall call{inputs.slice(), changed.slice(), results.slice(), combination_};
    set_awaits_a_use_of_weights(rust.followed(&call));
  }

 private:
  // Holds tensors while the call takes them off the stack.
  class Tensors {
   public:
    void add(const c10::IValue& value) {
      each_tensor(value, [&](const at::Tensor& tensor) { held_.push_back(tensor); });
    }

    Slice<const at::Tensor*> slice() {
      for (const auto& tensor : held_) addresses_.push_back(&tensor);
      return {addresses_.data(), addresses_.size()};
    }

   private:
    c10::SmallVector<at::Tensor, 4> held_;
    c10::SmallVector<const at::Tensor*, 4> addresses_;
  };

  c10::DispatchKeySet below_;
  Combination combination_;
};

// How to tell from its first two arguments that a call makes no weight, and changes none that was computed.
enum class Shortcut { Norm, Sum, Product, Write };

// In every step, activations meet weights in these calls and optimisers write with them. The rule's answer is plain
// then, so they go on with no boxing.
template <class Op, Shortcut kShortcut, class Signature = typename Op::schema>
struct ShortcutKernel;
template <class Op, Shortcut kShortcut, class Result, class... Args>
struct ShortcutKernel<Op, kShortcut, Result(Args...)> {
  // If `op` is this operator, puts the shortcut in front of its kernel.
  static void wrap(const c10::OperatorHandle& op, c10::KernelFunction& kernel) {
    if (!is_operator<Op>(op)) return;
    Redispatch<Op>::prepare(op);
    handle_ = op;
    boxed_ = new c10::KernelFunction(kernel);
    kernel = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(call));
  }

  C10_ALWAYS_INLINE static Result call(c10::DispatchKeySet keys, Args... args) {
    if (C10_UNLIKELY(reasons_to_follow_closely.load(std::memory_order_relaxed) > 0 || !changes_no_origin(args...))) return follow_closely(keys, args...);
    return Redispatch<Op>::call(keys & kBelowWeights, args...);
  }

 private:
  template <class Other, class... Rest>
  C10_ALWAYS_INLINE static bool changes_no_origin(const at::Tensor& self, const Other& other, const Rest&...) {
    if constexpr (kShortcut == Shortcut::Norm) {
      return !is_marked(self);
    } else if constexpr (kShortcut == Shortcut::Write) {
      return !is_marked(self) || !rust.is_computed(&self);
    } else {
      auto own = MarkableTensor::plain_size(self), others = MarkableTensor::plain_size(other);
      if (C10_UNLIKELY(!own || !others)) return false;
      if (C10_UNLIKELY(is_marked(self))) return !is_marked(other) && *others > *own;
      return kShortcut == Shortcut::Sum ? *own >= *others : *own > *others;
    }
  }

  C10_NOINLINE static Result follow_closely(c10::DispatchKeySet keys, Args... args) {
    if (!changes_no_origin(args...) || follows_unmarked_tensors()) return boxed_->template call<Result, Args...>(*handle_, keys, args...);
    if (kShortcut != Shortcut::Write && awaits_a_use_of_weights && is_visible()) {
      const at::Tensor* inputs[] = {tensor_in(args)...};
      FollowedCall call{{inputs, sizeof...(Args)}, {}, {}, Combination::General};
      set_awaits_a_use_of_weights(rust.followed(&call));
    }
    return Redispatch<Op>::call(keys & kBelowWeights, args...);
  }

  static const at::Tensor* tensor_in(const at::Tensor& tensor) { return &tensor; }
  static const at::Tensor* tensor_in(const std::optional<at::Tensor>& tensor) { return tensor && tensor->defined() ? &*tensor : nullptr; }
  template <class Other>
  static const at::Tensor* tensor_in(const Other&) {
    return nullptr;
  }

  static inline const c10::KernelFunction* boxed_ = nullptr;
  static inline std::optional<c10::OperatorHandle> handle_;
};

inline c10::KernelFunction with_shortcut(const c10::OperatorHandle& handle, c10::KernelFunction kernel) {
  ShortcutKernel<at::_ops::add_Tensor, Shortcut::Sum>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::mul_Tensor, Shortcut::Product>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::native_layer_norm, Shortcut::Norm>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::native_group_norm, Shortcut::Norm>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::native_batch_norm, Shortcut::Norm>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::cudnn_batch_norm, Shortcut::Norm>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::add__Tensor, Shortcut::Write>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::mul__Tensor, Shortcut::Write>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::mul__Scalar, Shortcut::Write>::wrap(handle, kernel);
  ShortcutKernel<at::_ops::addcdiv_, Shortcut::Write>::wrap(handle, kernel);
  return kernel;
}

// `set_data` asks this of its two tensors, and then gives the first the data and the keys of the second.
inline bool follow_set_data(c10::DispatchKeySet keys, const at::Tensor& target, const at::Tensor& data) {
  bool fits = Redispatch<at::_ops::_has_compatible_shallow_copy_type>::call(keys & kBelowWeights, target, data);
  if (fits) rust.replaced(&target, &data);
  return fits;
}

// Whether a call with a weight can make another one that nothing else would tell of.
inline bool needs_following(const c10::OperatorHandle& handle) {
  const auto& schema = handle.schema();
  auto mentions = [&](const char* word) { return schema.name().find(word) != std::string::npos; };
  auto has_argument = [&](auto test) { return std::any_of(schema.arguments().begin(), schema.arguments().end(), test); };
  bool is_seen_in_parts = handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) && !handle.hasKernelForDispatchKey(Key::CPU) &&
                          !handle.hasKernelForDispatchKey(Key::CompositeExplicitAutograd);
  bool takes_a_view = !schema.is_mutable() && has_argument([](const auto& argument) { return argument.alias_info() != nullptr; });
  // A factory, such as `zeros_like`, reads no values. `_to_copy` has the same arguments, and like `clone` ends in `copy_`.
  bool fills_or_copies = has_argument([](const auto& argument) { return argument.name() == "pin_memory"; }) || schema.name() == "aten::clone";
  // An embedding gives activations, and each result of a `_foreach` operator has inputs of its own.
  bool gives_no_weight = mentions("backward") || mentions("embedding") || mentions("_foreach");
  return !is_seen_in_parts && !takes_a_view && !fills_or_copies && !gives_no_weight;
}

inline bool writes_in_place(const c10::FunctionSchema& schema) {
  return !schema.arguments().empty() && !schema.arguments()[0].is_out() && is_written(schema.arguments()[0]);
}

// An operator with a formula gets none, since the kernel that counts it follows its result.
inline void register_following_kernel(const c10::OperatorHandle& handle, SeenBy seen_by, OperandPositions operands) {
  using SetDataCheck = at::_ops::_has_compatible_shallow_copy_type;
  if (handle.hasKernelForDispatchKey(kWeightKey)) return;
  if (is_operator<SetDataCheck>(handle)) {
    Redispatch<SetDataCheck>::prepare(handle);
    return register_kernel(handle, kWeightKey, c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(follow_set_data)));
  }
  if (operands.left >= 0 || !needs_following(handle)) return;
  const auto& name = handle.operator_name().name;
  bool is_sum = name == "aten::add" || name == "aten::add_";
  auto combination = seen_by != SeenBy::None ? Combination::Opaque : is_sum ? Combination::Sum : Combination::General;
  // A quantized tensor has no mark, so the operators that unpack one are seen whatever they are given.
  auto key = name == "aten::dequantize" || name == "aten::int_repr" ? kNamingKey : kWeightKey;
  auto kernel = with_shortcut(handle, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<FollowingKernel>(key, combination)));
  if (writes_in_place(handle.schema())) return WriteFollowingKernels::add(handle, std::move(kernel));
  register_kernel(handle, key, std::move(kernel));
}

}  // namespace tch_flops
