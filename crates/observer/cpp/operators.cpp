// Lists the dispatcher's operators for Rust, and puts kernels on those that it asks for.
#include "kernels.h"

namespace tch_flops {

// Each build defines these.
void install_own_kernels();
void register_naming_kernel(const c10::OperatorHandle& handle, SeenBy seen_by, OperandPositions operands);

namespace {

std::atomic<bool> operators_changed{true};

// Called with the dispatcher locked, so it can only take note.
struct Listener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override { operators_changed = true; }
  void onOperatorDeregistered(const c10::OperatorHandle&) override { ++operators_removed; }
};

// Other backends register kernels for composites late, from Python. On those, a composite's parts are counted.
constexpr std::pair<Key, Key> kAutogradKeys[] = {
    {Key::AutogradCPU, Key::CPU}, {Key::AutogradCUDA, Key::CUDA}, {Key::AutogradMPS, Key::MPS}, {Key::AutogradXPU, Key::XPU}, {Key::AutogradMeta, Key::Meta}};

bool is_composite(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) && !handle.hasKernelForDispatchKey(Key::CompositeExplicitAutograd);
}

// Registers on `key` unless another library has. True if our kernel is there.
bool observe_on(Hook& hook, Key key, std::optional<Key> backend = std::nullopt) {
  if (std::find(hook.keys.begin(), hook.keys.end(), key) != hook.keys.end()) return true;
  if (hook.handle.hasKernelForDispatchKey(key)) return false;
  register_kernel(hook.handle, key, observing_kernel(hook, key, backend));
  hook.keys.push_back(key);
  return true;
}

bool must_be_seen_whole(const Hook& composite, Key backend) {
  if (composite.has_user_formulas) return true;
  // A kernel for a real device would keep `torch.export` from taking a recurrent layer apart in its own way.
  if (composite.composite == Composite::Recurrent) return backend == Key::Meta;
  // The CPU pads no heads.
  return composite.composite != Composite::Attention || backend != Key::CPU;
}

// False if the operator cannot be observed.
bool observe(Hook& hook) {
  // libtorch's factory functions have a BackendSelect kernel of their own.
  if (!observe_on(hook, Key::BackendSelect)) return kIsLinked && observe_on(hook, kNamingKey);
  if (!is_composite(hook.handle)) return true;
  for (auto [autograd, backend] : kAutogradKeys) {
    if (must_be_seen_whole(hook, backend) && !hook.handle.hasKernelForDispatchKey(backend)) observe_on(hook, autograd, backend);
  }
  return true;
}

SeenBy seen_by_here(const c10::OperatorHandle& handle, SeenBy asked) {
  if (asked == SeenBy::AllOnMps && !at::globalContext().hasMPS()) return SeenBy::None;
  // An unknown composite from Python is made of other operators. One from a C++ library may be a kernel of its own.
  if (asked == SeenBy::AllUnlessComposite) return !kIsLinked && is_composite(handle) ? SeenBy::None : SeenBy::All;
  return asked;
}

// Rust holds a lock around this. An operator that was defined again comes with a new `op`.
void hook_operator(const c10::OperatorHandle& handle, const void* op, SeenBy asked, OperandPositions operands) {
  static auto& hooks = *new std::unordered_map<c10::OperatorName, std::unique_ptr<Hook>>;
  auto seen_by = seen_by_here(handle, asked);
  auto composite = composite_named(handle.operator_name().name);
  if (seen_by != SeenBy::None || composite != Composite::None) {
    auto& hook = hooks[handle.operator_name()];
    if (!hook) hook.reset(new Hook{handle, composite});
    hook->op = op;
    if (seen_by == SeenBy::WithUserFormula) {
      hook->has_user_formulas = true;
    } else {
      hook->seen_by = seen_by;
    }
    bool is_observed = observe(*hook);
    TORCH_CHECK(is_observed || seen_by != SeenBy::WithUserFormula, "`", handle.operator_name().name,
                "` only makes a tensor, and cannot be given a formula; price the operator that uses the tensor");
  }
  if (seen_by != SeenBy::WithUserFormula && !handle.hasKernelForDispatchKey(kNamingKey)) register_naming_kernel(handle, seen_by, operands);
}

}  // namespace

namespace exported {

bool install(const Callbacks* callbacks) noexcept {
  return protect([&] {
    rust = *callbacks;
    install_own_kernels();
    keep_registered(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
  });
}

// Lists every overload, with its argument names joined by commas, if any is new since the last call.
bool list_operators(void* list, void (*add)(void*, Slice<char>, Slice<char>, Slice<char>)) noexcept {
  if (!operators_changed.exchange(false)) return true;
  return protect([&] {
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
      auto handle = dispatcher.findSchema(name);
      if (!handle) continue;
      std::string arguments;
      for (const auto& argument : handle->schema().arguments()) arguments += argument.name() + ",";
      add(list, slice_of(name.name), slice_of(name.overload_name), slice_of(arguments));
    }
  });
}

bool hook(Slice<char> name, Slice<char> overload, const void* op, SeenBy seen_by, OperandPositions operands) noexcept {
  return protect([&] { hook_operator(find_operator(name, overload), op, seen_by, operands); });
}

}  // namespace exported
}  // namespace tch_flops
