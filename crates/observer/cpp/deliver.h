// Describes a finished operator call to Rust. Every counted call leaves C++ through `deliver`.
#pragma once

#include <ATen/Context.h>

#include "context.h"
#include "gpu_call.h"
#include "values.h"

namespace tch_flops {

inline thread_local Enclosing enclosing{};

// Set when a count wants to watch the autograd node of the call that was just reported.
inline thread_local bool is_node_wanted = false;

// Set while a count that this thread started may not know yet that its named weights are in use.
inline thread_local bool awaits_a_use_of_weights = false;

inline void set_awaits_a_use_of_weights(bool awaits) {
  if (std::exchange(awaits_a_use_of_weights, awaits) != awaits) awaits ? ++reasons_to_follow_closely : --reasons_to_follow_closely;
}

// Each build defines this. From then on a product's operands are seen before autocast, and its result's node can be watched.
void see_products_from_above();

// Set while an operator that is being counted runs its parts. A dispatch key could not say this alone: kernels may
// reset the thread's keys, and Python's `__torch_dispatch__` excludes all that are above it.
inline thread_local bool is_hidden = false;

// Whether counts may see the operators that this thread runs now. `keys` are this thread's.
C10_ALWAYS_INLINE bool is_visible(const c10::impl::PODLocalDispatchKeySet& keys = c10::impl::raw_local_dispatch_key_set) {
  if (kIsLinked) return !is_hidden && !keys.excluded().has(kNamingKey);
  // A fake tensor's kernel includes Meta. It may be cached or decomposed, so Python observes those further up.
  return !is_hidden && !keys.included().has_backend(c10::BackendComponent::MetaBit);
}

// Hides the parts of a visible operator. It sets the keys itself, which saves two calls into libc10.
class PartsHidden {
 public:
  explicit PartsHidden(c10::impl::PODLocalDispatchKeySet& keys = c10::impl::raw_local_dispatch_key_set) : keys_(keys) {
    is_hidden = true;
    if (kIsLinked) keys_.set_excluded(keys_.excluded().add(kNamingKey));
  }
  PartsHidden(const PartsHidden&) = delete;
  ~PartsHidden() {
    is_hidden = false;
    if (kIsLinked) keys_.set_excluded(keys_.excluded().remove(kNamingKey));
  }

 private:
  c10::impl::PODLocalDispatchKeySet& keys_;
};

// While this lives, operators run as they stand: no count, autograd, autocast, dispatch mode or profiler sees them.
class OwnOperators {
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set,
                                         c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView | kOurKeys};
  ScopedValue<bool> hidden_{is_hidden, true};
  at::DisableRecordFunctionGuard unrecorded_;
};

// The call that is being reported, as a formula in Python reads it.
struct BoxedCall {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments, results;
};
inline thread_local const BoxedCall* reported_call = nullptr;

C10_NOINLINE inline void tell_of_last_error() { rust.failed(slice_of(last_error)); }

// Runs work of the observer's own. A failure must not reach the user's operator, so the counts are told of it.
template <class Body>
bool observing(Body&& body) {
  bool succeeded = protect(body);
  if (C10_UNLIKELY(!succeeded)) tell_of_last_error();
  return succeeded;
}

// The autograd nodes that a call made, counted from the thread's next one when the call has run.
struct NodesMade {
  uint64_t before = 0, after = 0;
};

C10_ALWAYS_INLINE bool may_require_grad(const at::Tensor& tensor) { return autograd_meta_of(*tensor.unsafeGetTensorImpl()) != nullptr; }

// Whether autograd makes a node for a call with this argument.
inline bool makes_a_node(const at::Tensor& argument) { return may_require_grad(argument) && c10::GradMode::is_enabled() && argument.requires_grad(); }

C10_NOINLINE inline void describe_gpu_call(FinishedCall& call) {
  observing([&] {
    call.gpu = gpu_of(call.arguments);
    call.tf32 = tf32_for(call.arguments, call.gpu);
  });
}

C10_ALWAYS_INLINE void deliver_to(uint64_t count, const FinishedCall& call) {
  if (C10_LIKELY(!rust.observe(&call, count))) return;
  is_node_wanted = true;
  see_products_from_above();
}

// It has a copy of the tags, since the user's code may change this thread's.
C10_NOINLINE inline void deliver_to_each(const CountTags& tags, const FinishedCall& call) {
  for (auto count : Tags(tags.counts)) deliver_to(count, call);
}

C10_ALWAYS_INLINE void deliver(const void* op, c10::DispatchKeySet keys, const CountTags& tags, NodesMade nodes, Slice<Value> arguments, Slice<Value> results) {
  FinishedCall call{op, arguments, results, context_of(tags), 0, 0, &enclosing};
  uint64_t next = call.context.next_node.number;
  call.first_node = next - std::min(nodes.before, next);
  call.end_node = next + nodes.after;
  if (C10_UNLIKELY(keys.has_backend(c10::BackendComponent::CUDABit) || (tags.is_dry_run && is_dry_call_on_cuda))) describe_gpu_call(call);
  C10_LIKELY(tags.counts.size() == 1) ? deliver_to(tags.counts[0], call) : deliver_to_each(tags, call);
  if (C10_UNLIKELY(enclosing.complex_part)) ++enclosing.complex_part;
}

inline void deliver_boxed(const void* op, const c10::FunctionSchema& schema, c10::DispatchKeySet keys, const CountTags& tags, NodesMade nodes,
                         c10::ArrayRef<c10::IValue> given, c10::ArrayRef<c10::IValue> returned) {
  c10::impl::ExcludeDispatchKeyGuard keys_off(kOurKeys);
  ScopedValue hidden(is_hidden, true);
  BoxedCall call{schema, given, returned};
  ScopedValue<const BoxedCall*> reporting(reported_call, &call);
  Values arguments, results;
  // A call that cannot be described arrives with no arguments, and is listed as uncounted.
  bool is_described = observing([&] {
    for (size_t i = 0; i < given.size(); ++i) arguments.add(given[i], schema.arguments()[i]);
    for (const auto& result : returned) results.add(result);
    arguments.add_sparse_patterns();
  });
  deliver(op, keys, tags, nodes, is_described ? arguments.slice() : Slice<Value>(), results.slice());
}

}  // namespace tch_flops
