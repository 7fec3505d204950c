// Finds operators, and registers kernels for the life of the process.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "boundary.h"
#include "private_fields.h"

namespace tch_flops {

// How many definitions libraries have taken back.
inline std::atomic<uint64_t> operators_removed{0};

inline c10::OperatorHandle find_operator(Slice<char> name, Slice<char> overload) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(std::string(name.data, name.size).c_str(),
                                                        std::string(overload.data, overload.size).c_str());
}

// The list keeps registrations out of leak checkers' reports.
inline void keep_registered(c10::RegistrationHandleRAII registration) {
  static std::mutex mutex;
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  std::lock_guard lock(mutex);
  registrations->push_back(std::move(registration));
}

inline void register_kernel(const c10::OperatorHandle& handle, c10::DispatchKey key, c10::KernelFunction kernel) {
  keep_registered(c10::Dispatcher::singleton().registerImpl(handle.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "tch-flops"));
}

inline void register_fallback(c10::DispatchKey key, c10::KernelFunction kernel) {
  keep_registered(c10::Dispatcher::singleton().registerFallback(key, std::move(kernel), "tch-flops"));
}

constexpr c10::DispatchKeySet keys_below(c10::DispatchKey key) { return {c10::DispatchKeySet::FULL_AFTER, key}; }

// `Op::redispatch`, without its two calls into libtorch. Most calls have the keys of the first, and need no look-up.
template <class Op, class Signature = typename Op::schema>
class Redispatch;
template <class Op, class Result, class... Args>
class Redispatch<Op, Result(Args...)> {
 public:
  // Must come before a kernel that uses `call` is registered.
  static void prepare(const c10::OperatorHandle& handle) {
    if (!handle_) handle_ = handle.typed<Result(Args...)>();
  }

  C10_ALWAYS_INLINE static Result call(c10::DispatchKeySet keys, Args... args) {
    bool is_quick = keys.raw_repr() == first_keys_.load(std::memory_order_acquire) && first_entry_->isValidUnboxed();
    if (C10_UNLIKELY(!is_quick)) return look_up_and_call(keys, args...);
    return first_entry_->template call<Result, Args...>(*handle_, keys, std::forward<Args>(args)...);
  }

 private:
  C10_NOINLINE static Result look_up_and_call(c10::DispatchKeySet keys, Args... args) {
    // The entry stays where it is in the operator's table, whatever is registered there.
    const auto& entry = definition_of(*handle_)->op.lookup(keys);
    [[maybe_unused]] static bool is_first_kept = (first_entry_ = &entry, first_keys_.store(keys.raw_repr(), std::memory_order_release), true);
    return entry.template call<Result, Args...>(*handle_, keys, std::forward<Args>(args)...);
  }

  static inline std::optional<c10::TypedOperatorHandle<Result(Args...)>> handle_;
  // No call has every key.
  static inline std::atomic<uint64_t> first_keys_{UINT64_MAX};
  static inline const c10::KernelFunction* first_entry_ = nullptr;
};

}  // namespace tch_flops
