// Moves every operator onto the meta device, where tensors have shapes and no data.
#include <ATen/native/transformers/sdp_utils_cpp.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <unordered_set>

#include "carry.h"
#include "effects.h"

namespace tch_flops {

std::string describe(Refusal refusal, const std::string& op) {
  std::string message;
  rust.refuse(refusal, slice_of(op), &message);
  return message;
}

[[noreturn]] void refuse(Refusal refusal, const std::string& op) { throw std::runtime_error(describe(refusal, op)); }

bool reads_values(std::string_view op) {
  for (std::string_view reader : {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "argwhere", "masked_select", "equal",
                                  "allclose", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"}) {
    if (op.substr(op.find("::") + 2) == reader) return true;
  }
  return false;
}

// libtorch reads these on the CPU whatever the device, to learn shapes.
bool holds_lengths(const std::string& argument) {
  return argument == "lengths" || argument == "batch_sizes" || argument == "input_lengths" || argument == "target_lengths";
}

class DryRun {
 public:
  explicit DryRun(bool owns_real_tensors) : owns_real_tensors_(owns_real_tensors) {}

  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard parts_are_already_meta(kEveryOpKey);
    const auto& name = op.operator_name().name;
    Arguments arguments(op, *stack);
    if (runs_for_real(name, arguments)) {
      op.redispatchBoxed(keys & kBelowEveryOp, stack);
      std::lock_guard lock(mutex_);
      each_result(op, *stack, [&](const at::Tensor& result) { made_.emplace(storage_of(result), result.storage().getWeakStorageImpl()); });
      return;
    }
    bool copies = name == "aten::to" && arguments[0].toTensor().device() != arguments.device();
    // tch moves a tensor to the CPU just before it reads it through a pointer. Should that read come, this was its row.
    if (name == "aten::to" && arguments.device().is_cpu()) describe(Refusal::Read, "copy_data");
    move_to_meta(name, arguments);
    if (name == "aten::item") refuse(Refusal::Read, name);
    if (!(name == "aten::scaled_dot_product_attention" && attend_fused(arguments, *stack))) run_on_meta(op, stack);
    if (copies && is_outside(stack->back().toTensor())) stack->back() = stack->back().toTensor().clone();
    // tch copies from `data_ptr` unchecked, and a meta tensor's is null.
    each_result(op, *stack, [](const at::Tensor& result) {
      if (result.is_meta() && storage_of(result)) result.storage().unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
    });
  }

 private:
  struct Twin {
    WeakTensor pin;
    at::Tensor meta;
  };

  template <class Visit>
  static void each_result(const c10::OperatorHandle& op, const torch::jit::Stack& stack, Visit&& visit) {
    for (const auto& result : torch::jit::last(stack, op.schema().returns().size())) each_tensor(result, visit);
  }

  // Tensors that their maker fills through a pointer, and the scalars that TorchScript computes sizes with.
  bool runs_for_real(const std::string& name, const Arguments& arguments) {
    if (name == "aten::zeros" || name == "aten::empty") {
      auto *size = arguments.find("size"), *device = arguments.find("device");
      if (!size || !device) return false;
      if (torch::jit::currentCallstack().empty()) return name == "aten::zeros" && device->isNone();
      return name == "aten::empty" && arguments.device().is_cpu() && c10::multiply_integers(size->toIntVector()) <= 1024;
    }
    bool any = false, all = true;
    std::lock_guard lock(mutex_);
    for (size_t i = 0; i < arguments.size() && all; ++i) {
      all = !arguments[i].isDevice() && arguments.name(i) != "size" && arguments.name(i) != "repeats";
      each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        any = true;
        all = all && tensor.is_cpu() && tensor.dim() == 0 && tensor.has_storage() && !tensor.requires_grad() &&
              !stale_.count(storage_of(tensor)) && !arguments.writes(i);
      });
    }
    return any && all && !torch::jit::currentCallstack().empty();
  }

  void move_to_meta(const std::string& name, const Arguments& arguments) {
    // `set_data` asks this, then swaps the data behind the dispatcher's back.
    bool swaps_data = name == "aten::_has_compatible_shallow_copy_type";
    for (size_t i = 0; i < arguments.size(); ++i) {
      auto& argument = arguments[i];
      if (argument.isDevice() || (argument.isNone() && arguments.name(i) == "device")) argument = c10::Device(at::kMeta);
      if (argument.isBool() && arguments.name(i) == "pin_memory") argument = false;
      if (argument.isStorage()) {
        // Only loading and saving pass a storage. A file saved from here would look whole and have no values.
        if (argument.toStorage().device_type() == at::kMeta) refuse(Refusal::Read, "save");
        argument = c10::Storage({}, argument.toStorage().nbytes(), c10::GetAllocator(at::kMeta), true);
      }
      if (holds_lengths(arguments.name(i))) continue;
      bool written = arguments.writes(i) || (swaps_data && i == 0);
      map_tensors(argument, [&](const at::Tensor& tensor) {
        auto meta = twin(tensor);
        if (written && is_outside(meta)) refuse(Refusal::Write, swaps_data ? "set_data" : name);
        if (written && !tensor.is_meta()) {
          std::lock_guard lock(mutex_);
          stale_.insert(storage_of(tensor));
        }
        return meta;
      });
    }
  }

  // The meta tensor that stands for a real one. It is a leaf, so backward stops short of the real one.
  at::Tensor twin(const at::Tensor& real) {
    auto* impl = real.unsafeGetTensorImpl();
    if (real.is_meta() || impl->is_wrapped_number()) return real;
    std::unique_lock lock(mutex_);
    auto found = twins_.find(impl);
    if (found == twins_.end()) {
      if (real.layout() != at::kStrided || real.is_quantized() || real.is_nested()) {
        lock.unlock();
        refuse(Refusal::NoShape, "a sparse, quantized or nested operand");
      }
      auto meta = at::empty_strided(real.sizes(), real.strides(), real.options().device(at::kMeta));
      if (!owns_real_tensors_ && !made_.count(storage_of(real))) outside_.insert(storage_of(meta));
      found = twins_.emplace(impl, Twin{WeakTensor(real.getIntrusivePtr()), meta}).first;
    }
    auto meta = found->second.meta;
    lock.unlock();
    if (meta.is_leaf() && meta.requires_grad() != real.requires_grad()) meta.set_requires_grad(real.requires_grad());
    auto handles = carried();
    rust.copied(&real, &meta, {handles.data(), handles.size()});
    return meta;
  }

  bool is_outside(const at::Tensor& meta) {
    std::lock_guard lock(mutex_);
    return outside_.count(storage_of(meta));
  }

  // On meta libtorch always takes the unfused path. This takes the fused one where the CPU would.
  static bool attend_fused(const Arguments& arguments, torch::jit::Stack& stack) {
    // The CPU's choice reads only shapes, strides and dtypes, and takes the same arguments as attention itself.
    static const auto choose = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_sdp_choice", "");
    torch::jit::Stack choice(stack.end() - arguments.size(), stack.end());
    choose.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &choice);
    if (choice.back().toInt() != static_cast<int64_t>(sdp::SDPBackend::flash_attention)) return false;

    bool batched = arguments[0].toTensor().dim() == 4;
    auto operand = [&](size_t i) { return batched ? arguments[i].toTensor() : arguments[i].toTensor().unsqueeze(0); };
    auto query = operand(0), key = operand(1), value = operand(2);
    if (query.dtype() != key.dtype() || query.dtype() != value.dtype()) return false;  // the other path says why not
    auto output = std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0, !arguments.is_false("is_causal"), arguments.find("attn_mask")->toOptional<at::Tensor>(),
        arguments.find("scale")->toOptional<double>()));
    torch::jit::drop(stack, arguments.size());
    stack.emplace_back(batched ? output : output.squeeze(0));
    return true;
  }

  // Dispatches anew, since the arguments' keys have changed.
  static void run_on_meta(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    try {
      op.callBoxed(stack);
    } catch (const c10::Error& error) {
      std::string message = error.what_without_backtrace(), name = op.operator_name().name;
      if (message.find("cannot be called on meta tensors") != std::string::npos) refuse(Refusal::Read, name);
      if (!dynamic_cast<const c10::NotImplementedError*>(&error)) throw;
      // The message starts with the operator that had no kernel, which may be a part of this one.
      auto start = message.find("aten::");
      auto missing = start == std::string::npos ? name : message.substr(start, message.find_first_of(":.' ", start + 6) - start);
      refuse(reads_values(name) || reads_values(missing) ? Refusal::Read : Refusal::NoShape, name);
    }
  }

  bool owns_real_tensors_;
  std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Twin> twins_;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> made_;  // real, but made in the dry run
  std::unordered_set<const c10::StorageImpl*> outside_;            // of twins that must not be written
  std::unordered_set<const c10::StorageImpl*> stale_;              // real, and behind their twins
};

using CurrentDryRun = Travelling<DryRun, Cargo::DryRun>;

// Runs one operator inside a dry run. False if the thread is in none.
bool run_dry(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  auto dry_run = CurrentDryRun::innermost();
  if (dry_run) dry_run->call(op, keys, stack);
  return dry_run != nullptr;
}

struct ActiveDryRun {
  // The optimiser folds constants, and would leave meta tensors in a graph that later runs for real.
  explicit ActiveDryRun(std::shared_ptr<DryRun> dry_run) : current(std::move(dry_run)) { torch::jit::setGraphExecutorOptimize(false); }
  ~ActiveDryRun() { torch::jit::setGraphExecutorOptimize(optimised); }
  CurrentDryRun current;
  bool optimised = torch::jit::getGraphExecutorOptimize();
};

extern "C" ActiveDryRun* tf_dry_run_begin(bool owns_real_tensors) noexcept {
  auto outer = CurrentDryRun::innermost();
  return new ActiveDryRun(outer ? outer : std::make_shared<DryRun>(owns_real_tensors));
}

extern "C" void tf_dry_run_free(ActiveDryRun* active) noexcept { delete active; }

}  // namespace tch_flops
