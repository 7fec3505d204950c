// The exports that measuring needs: gradients, device timers and storages.
#include <torch/library.h>

#include "measurement.h"

namespace tch_flops {

// An operator that does nothing. The counts that measure memory see its arguments.
void define_gradients_at_start() {
  static auto* library = new torch::Library(torch::Library::FRAGMENT, "tch_flops", std::nullopt, __FILE__, __LINE__);
  library->def("gradients_at_start(Tensor[] gradients) -> ()", [](at::TensorList) {});
}

namespace exported {

void show_gradients(Slice<const WeakTensor*> parameters) noexcept {
  observing([&] {
    std::vector<at::Tensor> gradients;
    for (size_t i = 0; i < parameters.size; ++i) {
      at::Tensor parameter(parameters.data[i]->lock());
      if (parameter.defined() && parameter.is_leaf() && parameter.grad().defined()) gradients.push_back(parameter.grad());
    }
    static const auto show = c10::Dispatcher::singleton().findSchemaOrThrow("tch_flops::gradients_at_start", "");
    if (!gradients.empty()) show.typed<void(at::TensorList)>().call(gradients);
  });
}

bool timer_has_finished(const DeviceTimer* timer) noexcept {
  // After a failure there is nothing to wait for, and `timer_nanoseconds` will tell of it.
  bool has_finished = true;
  protect([&] { has_finished = timer->has_finished(); });
  return has_finished;
}

bool timer_nanoseconds(const DeviceTimer* timer, uint64_t* nanoseconds) noexcept {
  return protect([&] { *nanoseconds = timer->nanoseconds(); });
}

void timer_free(DeviceTimer* timer) noexcept { timer->give_back(); }

// The text lasts until this thread's next call.
Slice<char> device_name(c10::DeviceType type, c10::DeviceIndex index) noexcept {
  thread_local std::string name;
  return slice_of(name = c10::Device(type, type == at::kCPU ? -1 : index).str());
}

// Takes a weak reference, which keeps the address from going to another storage and keeps none of the data.
void watch_storage(c10::StorageImpl* storage) noexcept { c10::raw::weak_intrusive_ptr::incref(storage); }

void unwatch_storage(c10::StorageImpl* storage) noexcept { c10::raw::weak_intrusive_ptr::decref(storage); }

// The position of the first storage that has died or has another size, or `size`. Its `bytes` are brought up to date.
size_t find_changed_storage(WatchedStorage* storages, size_t size) noexcept {
  for (size_t i = 0; i < size; ++i) {
    auto* storage = storages[i].storage;
    if (!storage) __builtin_unreachable();
    bool is_alive = c10::raw::weak_intrusive_ptr::use_count(storage) > 0;
    if (C10_LIKELY(is_alive && uint64_t(size_of(*storage).as_int_unchecked()) == storages[i].bytes)) continue;
    uint64_t bytes = is_alive ? size_of(*storage).maybe_as_int().value_or(0) : WatchedStorage::kFreed;
    if (bytes != storages[i].bytes) {
      storages[i].bytes = bytes;
      return i;
    }
  }
  return size;
}

}  // namespace exported
}  // namespace tch_flops
