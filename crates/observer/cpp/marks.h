// Marks the tensors whose operators a count wants to see: named weights, and what is computed from them.
//
// The mark is `kWeightKey` in the tensor's own key set, and views inherit it. It only brings a call to following.h, and
// each count keeps its own record of what a tensor is. So a mark is never taken off: one that is out of date costs a
// look-up, and on a thread with no count it does nothing.
#pragma once

#include "deferred_kernels.h"
#include "tags.h"

namespace tch_flops {

// A write in place can only change what a computed weight is. So the kernels of those operators wait until there is
// one, and an optimiser's step pays nothing in a model that has none.
using WriteFollowingKernels = DeferredKernels<kWeightKey>;

// A view that was taken before its weight was marked has no mark. While there may be one, every operator is followed.
C10_ALWAYS_INLINE bool follows_unmarked_tensors() { return c10::impl::raw_local_dispatch_key_set.included().has(kWeightKey); }

// What libtorch has no public function for.
struct MarkableTensor : c10::TensorImpl {
  // Its elements and its dimensions, unless its sizes are symbols or a subclass's. Unlike `numel`, this makes no call.
  C10_ALWAYS_INLINE static std::optional<std::pair<int64_t, size_t>> plain_size(const at::Tensor& tensor) {
    const auto& fields = static_cast<const MarkableTensor&>(*tensor.unsafeGetTensorImpl());
    if (fields.matches_policy(SizesStridesPolicy::CustomSizes)) return std::nullopt;
    return std::pair(fields.numel_, fields.sizes_and_strides_.size());
  }

  // Other threads may be using the tensor, so this changes the one bit in one step.
  static void add_mark(c10::TensorImpl& tensor) {
    static_assert(sizeof(c10::DispatchKeySet) == sizeof(uint64_t));
    auto* keys = reinterpret_cast<uint64_t*>(&static_cast<MarkableTensor&>(tensor).key_set_);
    __atomic_fetch_or(keys, c10::DispatchKeySet(kWeightKey).raw_repr(), __ATOMIC_RELAXED);
  }
};

// `set_data` wants the same keys of two tensors, unless they are dense ones of a common device. Others, such as
// quantized ones, stay unmarked, so that it cannot fail. A dry run answers for its own tensors.
inline void mark(const at::Tensor& tensor) {
  if (!kIsLinked || !tensor.defined() || is_marked(tensor) || !tensor.has_storage()) return;
  auto& impl = *tensor.unsafeGetTensorImpl();
  bool stays_compatible = impl.has_compatible_shallow_copy_type(impl.key_set().add(kWeightKey));
  if (stays_compatible || (tensor.is_meta() && has_tag(TagKind::DryRun))) MarkableTensor::add_mark(impl);
}

}  // namespace tch_flops
