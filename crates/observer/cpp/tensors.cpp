// What tch does not expose of a tensor: its memory, its history, its mark, and weak references.
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "deliver.h"
#include "history.h"
#include "marks.h"

namespace tch_flops {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// A hook that does nothing, and dies with its node. A weak pointer to the node itself would put off
// its destructor, and so keep alive the leaves that it saved.
struct NodeLifetimeHook final : torch::autograd::FunctionPreHook {
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override { return gradients; }
  std::shared_ptr<bool> alive = std::make_shared<bool>();
};
using WeakNode = std::weak_ptr<bool>;

C10_ALWAYS_INLINE const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

namespace {

// Null if it has never required a gradient, and is no view.
C10_ALWAYS_INLINE torch::autograd::AutogradMeta* autograd_of(const at::Tensor& tensor) {
  return static_cast<torch::autograd::AutogradMeta*>(autograd_meta_of(*tensor.unsafeGetTensorImpl()).get());
}

const at::Tensor& base_of(const at::Tensor& tensor) {
  auto* meta = autograd_of(tensor);
  if (!meta || !meta->is_view_) return tensor;
  auto* view = static_cast<torch::autograd::DifferentiableViewMeta*>(meta);
  return view->has_bw_view() ? view->get_backward_view().base_ : tensor;
}

// Read from the base, since asking a view may rebuild its node.
const NodePtr* node_of(const at::Tensor& tensor) {
  auto* meta = autograd_of(base_of(tensor));
  return meta && meta->grad_fn_ ? &meta->grad_fn_ : nullptr;
}

[[gnu::flatten]] Memory memory_of(const at::Tensor& tensor) {
  Memory memory;
  if (!tensor.defined() || tensor.is_nested()) return memory;
  memory.tensor = tensor.unsafeGetTensorImpl();
  memory.base = base_of(tensor).unsafeGetTensorImpl();
  memory.elements = tensor.numel();
  memory.requires_grad = tensor.requires_grad();
  memory.is_marked = is_marked(tensor);
  memory.storage = storage_of(tensor);
  if (memory.storage) {
    memory.begin = tensor.storage_offset() * tensor.itemsize();
    memory.bytes = memory.elements * tensor.itemsize();
    memory.storage_bytes = memory.storage->nbytes();
  }
  return memory;
}

auto as_tuple(const Memory& memory) {
  const auto& [tensor, base, storage, begin, bytes, storage_bytes, elements, requires_grad, is_marked] = memory;
  return std::tie(tensor, base, storage, begin, bytes, storage_bytes, elements, requires_grad, is_marked);
}

void prefetch(const Memory& memory) {
  constexpr size_t kCacheLine = 64;
  if (!memory.storage) return;
  for (size_t at = 0; at < sizeof(c10::TensorImpl); at += kCacheLine) __builtin_prefetch(reinterpret_cast<const char*>(memory.tensor) + at);
  __builtin_prefetch(reinterpret_cast<const char*>(memory.storage) + kCacheLine / 2);
}

// Later views of the same data are taken from either of these.
void mark_with_base(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  mark(tensor);
  mark(base_of(tensor));
}

}  // namespace

namespace exported {

Memory memory(const at::Tensor* tensor) noexcept { return memory_of(*tensor); }

Slice<int64_t> shape(const at::Tensor* tensor) noexcept {
  if (!tensor->defined() || tensor->is_nested()) return {};
  return {tensor->sizes().data(), tensor->sizes().size()};
}

// Writes up to `most` leaves that a tensor was computed from before `start`, and gives how many. See `Leaves`.
size_t leaves(const at::Tensor* tensor, NodeId start, const c10::TensorImpl** found, size_t most) noexcept {
  const auto* node = node_of(*tensor);
  if (!node || ((*node)->thread_id() == start.thread && (*node)->sequence_nr() >= start.number)) return 0;
  // A recompute makes its nodes on other threads, and is placed by its first run.
  if (torch::autograd::get_current_graph_task_id() != -1) return 0;
  size_t size = 0;
  protect([&] {
    Leaves leaves(torch::autograd::Edge(*node, base_of(*tensor).output_nr()));
    if (leaves.tensors.size() <= most) size = std::copy(leaves.tensors.begin(), leaves.tensors.end(), found) - found;
  });
  return size;
}

// Marks a computed weight.
void mark(const at::Tensor* tensor) noexcept {
  observing(WriteFollowingKernels::register_all);
  mark_with_base(*tensor);
}

bool is_marked(const at::Tensor* tensor) noexcept { return tch_flops::is_marked(*tensor); }

// The tensor that a view was taken from, or the tensor itself.
const at::Tensor* base(const at::Tensor* tensor) noexcept { return &base_of(*tensor); }

// Reads up to `most` evenly spaced values, and gives how many. A tensor that cannot be read gives none.
size_t sample(const at::Tensor* tensor, double* values, size_t most) noexcept {
  size_t size = 0;
  protect([&] {
    c10::AutoGradMode no_grad(false);
    // An odd step visits many columns of a matrix whose width is a power of two.
    int64_t step = (tensor->numel() / most) | 1;
    auto samples = tensor->reshape(-1).slice(0, 0, most * step, step).to(at::kCPU).to(at::kDouble).contiguous();
    std::copy_n(samples.const_data_ptr<double>(), samples.numel(), values);
    size = samples.numel();
  });
  return size;
}

WeakTensor* weak_tensor(const at::Tensor* tensor) noexcept { return new WeakTensor(tensor->getIntrusivePtr()); }
Memory weak_tensor_memory(const WeakTensor* weak) noexcept { return memory_of(at::Tensor(weak->lock())); }
void weak_tensor_free(WeakTensor* weak) noexcept { delete weak; }

// Whether each tensor's memory is still as listed. Rust holds a weak reference to each.
bool are_unmoved(Slice<Memory> listed) noexcept {
  // They are seldom in a cache when a step starts, and each lock would wait for its own.
  for (size_t i = 0; i < listed.size; ++i) prefetch(listed.data[i]);
  return std::all_of(listed.data, listed.data + listed.size, [](const Memory& before) {
    if (!before.tensor) return true;
    auto weak = WeakTensor::reclaim(const_cast<c10::TensorImpl*>(before.tensor));
    auto now = memory_of(at::Tensor(weak.lock()));
    weak.release();
    return as_tuple(now) == as_tuple(before);
  });
}

// Marks a named weight, and gives how many tensors share its storage.
size_t weak_tensor_mark(const WeakTensor* weak) noexcept {
  at::Tensor tensor(weak->lock());
  if (!storage_of(tensor)) return 0;
  mark_with_base(tensor);
  return tensor.unsafeGetTensorImpl()->unsafe_storage().use_count();
}

WeakStorage* weak_storage(const at::Tensor* tensor) noexcept {
  return storage_of(*tensor) ? new WeakStorage(tensor->storage().getWeakStorageImpl()) : nullptr;
}
bool weak_storage_alive(const WeakStorage* weak) noexcept { return !weak->expired(); }
void weak_storage_free(WeakStorage* weak) noexcept { delete weak; }

// Watches the node that made a tensor, and gives its id. Null if autograd recorded none.
WeakNode* weak_node(const at::Tensor* tensor, NodeId* id) noexcept {
  const auto* node = tensor->defined() ? node_of(*tensor) : nullptr;
  if (!node) return nullptr;
  *id = {(*node)->thread_id(), (*node)->sequence_nr()};
  auto hook = std::make_unique<NodeLifetimeHook>();
  auto* weak = new WeakNode(hook->alive);
  (*node)->add_pre_hook(std::move(hook));
  return weak;
}
bool weak_node_alive(const WeakNode* weak) noexcept { return !weak->expired(); }
void weak_node_free(WeakNode* weak) noexcept { delete weak; }

}  // namespace exported
}  // namespace tch_flops
