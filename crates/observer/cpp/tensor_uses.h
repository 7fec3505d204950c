// Lists the tensors of one measured call.
#pragma once

#include <deque>

#include "boundary.h"
#include "tags.h"

namespace tch_flops {
namespace {

class TensorUses {
 public:
  Slice<TensorUse> slice() const { return {uses_.data(), uses_.size()}; }

  // A boxed call takes its arguments off the stack, so it needs copies. They are let go when it ends, as its caller's are.
  const at::Tensor& hold(const at::Tensor& argument) { return held_.emplace_back(argument); }

  // The tensor must stay where it is until the call has ended. Its device is read now: a fake tensor asks Python, which
  // must not run while the call's exception is on its way.
  C10_ALWAYS_INLINE void add(const at::Tensor& tensor, c10::Device device, TensorUse::Access access) {
    uses_.push_back({&tensor, nullptr, 0, 0, device.type(), device.index(), access, false, is_marked(tensor)});
    if (C10_UNLIKELY(access == TensorUse::Written)) note_size_before_write(uses_.back());
  }

  // Call it once the call has run, and its results have been added. Tensors with no memory are dropped.
  C10_ALWAYS_INLINE void read_memory() {
    bool has_all = true;
    for (auto& use : uses_) has_all &= fill_in(use);
    if (C10_UNLIKELY(!has_all)) drop_those_with_no_memory();
    if (C10_UNLIKELY(!made_inside_.empty())) add_those_left_alive();
  }

  // Some tensors outlive the call that made them without being its results, as a copy that autograd saves does.
  void note_made_inside(const at::Tensor& tensor) { made_inside_.push_back(tensor.storage().getWeakStorageImpl()); }

  void clear() {
    uses_.clear();
    if (!held_.empty()) held_.clear();
    made_inside_.clear();
  }

 private:
  // The call may resize it.
  static void note_size_before_write(TensorUse& use) {
    const auto* storage = storage_of(*use.tensor);
    if (auto bytes = storage ? size_of(*storage).maybe_as_int() : std::nullopt) std::tie(use.storage, use.storage_bytes) = std::pair(storage, *bytes);
  }

  // False if its tensor has no memory. Its `storage` is null then.
  static bool fill_in(TensorUse& use) {
    const auto& tensor = *use.tensor;
    const auto* impl = tensor.unsafeGetTensorImpl();
    constexpr c10::DispatchKeySet kWithNoMemory{Key::ZeroTensor, Key::FuncTorchBatched, Key::FuncTorchGradWrapper};
    bool has_none = impl->is_wrapped_number() || impl->has_symbolic_sizes_strides() || impl->key_set().has_any(kWithNoMemory);
    const auto* before = std::exchange(use.storage, C10_UNLIKELY(has_none) ? nullptr : storage_of(tensor));
    if (C10_UNLIKELY(!use.storage)) return false;
    if (use.storage != before) use.storage_bytes = use.storage->nbytes();
    use.bytes = C10_UNLIKELY(tensor.is_nested()) ? use.storage->nbytes() : distinct_elements(tensor) * tensor.itemsize();
    const auto* meta = autograd_of(base_of(tensor));
    use.is_trainable_leaf = meta && meta->requires_grad_ && !meta->grad_fn_;
    use.is_marked = is_marked(tensor);
    return true;
  }

  C10_NOINLINE void drop_those_with_no_memory() {
    uses_.erase(std::remove_if(uses_.begin(), uses_.end(), [](const TensorUse& use) { return !use.storage; }), uses_.end());
  }

  C10_NOINLINE void add_those_left_alive() {
    auto end_of_living = std::remove_if(made_inside_.begin(), made_inside_.end(), [](const auto& weak) { return weak.expired(); });
    for (auto weak = made_inside_.begin(); weak != end_of_living; ++weak) {
      const auto* storage = weak->_unsafe_get_target();
      auto bytes = size_of(*storage).maybe_as_int();
      auto is_it = [&](const TensorUse& use) { return use.storage == storage; };
      if (!bytes || std::any_of(uses_.begin(), uses_.end(), is_it)) continue;
      // A fake tensor's storage does not know the device that it stands for.
      bool is_fake = storage->device_type() == at::kMeta && !uses_.empty();
      auto device = is_fake ? c10::Device(uses_.back().device_type, uses_.back().device_index) : storage->device();
      uses_.push_back({nullptr, storage, uint64_t(*bytes), 0, device.type(), device.index(), TensorUse::LeftAlive, false, false});
    }
  }

  // An expanded dimension has one element in memory.
  static uint64_t distinct_elements(const at::Tensor& tensor) {
    auto sizes = tensor.sizes(), strides = tensor.strides();
    uint64_t elements = 1;
    for (size_t i = 0; i < sizes.size(); ++i) elements *= strides[i] == 0 ? std::min<int64_t>(sizes[i], 1) : sizes[i];
    return elements;
  }

  std::vector<TensorUse> uses_;
  std::vector<WeakStorage> made_inside_;
  std::deque<at::Tensor> held_;
};

}  // namespace
}  // namespace tch_flops
