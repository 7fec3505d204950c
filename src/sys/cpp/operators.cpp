// Lists the dispatcher's operators for Rust, and registers what it asks for.
#include <ATen/core/dispatch/Dispatcher.h>

#include "carry.h"

namespace tch_flops {

namespace {

std::atomic<bool> operators_changed{true};

// Called with the dispatcher locked, so it can only take note.
struct Listener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override { operators_changed = true; }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

c10::OperatorHandle find_operator(Slice<char> name, Slice<char> overload) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(std::string(name.data, name.size).c_str(),
                                                        std::string(overload.data, overload.size).c_str());
}

}  // namespace

extern "C" {

bool tf_install(const Rust* calls) noexcept {
  return protect([&] {
    rust = *calls;
    auto& dispatcher = c10::Dispatcher::singleton();
    keep_registered(dispatcher.registerFallback(kCountKey, c10::KernelFunction::makeFallthrough(), "tch-flops"));
    keep_registered(dispatcher.registerFallback(kEveryOpKey, c10::KernelFunction::makeFromBoxedFunction<&every_op>(), "tch-flops"));
    keep_registered(dispatcher.addRegistrationListener(std::make_unique<Listener>()));
  });
}

// Lists every overload, with its argument names joined by commas, if any is new since the last call.
bool tf_list_operators(void* list, void (*add)(void*, Slice<char>, Slice<char>, Slice<char>)) noexcept {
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

bool tf_hook(Slice<char> name, Slice<char> overload, const void* op, Interest interest) noexcept {
  return protect([&] { hook_operator(find_operator(name, overload), op, interest); });
}

bool tf_supply_shape(Slice<char> name, Slice<char> overload, const void* op) noexcept {
  return protect([&] { supply_shape(find_operator(name, overload), op); });
}

}  // extern "C"
}  // namespace tch_flops
