// The one table through which Rust calls C++. ../src/functions.rs mirrors it.
#pragma once

#include "boundary.h"

namespace tch_flops {

// Raise this with any change to a type in boundary.h, or to a function's signature.
constexpr uint32_t kTableVersion = 5;

#define TCH_FLOPS_FUNCTIONS(X)                                                                                  \
  X(install) X(list_operators) X(hook) X(last_error) X(set_text) X(context) X(set_tag) X(tag_at) X(hide)        \
  X(reveal) X(visible) X(grad_enabled) X(modes) X(set_modes) X(set_cpu_autocast) X(memory) X(shape) X(leaves)   \
  X(base) X(sample) X(weak_tensor) X(weak_tensor_memory) X(weak_tensor_free) X(weak_storage) X(weak_storage_alive)      \
  X(weak_storage_free) X(weak_node) X(weak_node_alive) X(weak_node_free) X(are_unmoved) X(weak_tensor_mark) X(mark) \
  X(is_marked) X(show_gradients) X(timer_has_finished) X(timer_nanoseconds) X(timer_free) X(device_name) X(watch_storage) X(unwatch_storage)   \
  X(find_changed_storage)                                                                                       \
  X(gpus_in_use) X(wait_for_device) X(tf32_choose) X(tf32_restore) X(mask_count) X(mask_unmasked_pairs) X(mask_free)

// Checkpoints and dry runs, which only tch programs have.
#define TCH_FLOPS_LINKED_FUNCTIONS(X)                                                                           \
  X(install_linked) X(script_buffers) X(segment_begin) X(segment_end) X(segment_free) X(push_tensor) X(nanoseconds_in_checks)     \
  X(release_abandoned_segments) X(show_stand_ins) X(see_product)                                                \
  X(supply_shape) X(add_result_shape) X(dry_run_begin) X(dry_run_end) X(dry_run_free) X(tap_begin) X(tap_free) \
  X(forward_signature) X(run_forward)

#define TCH_FLOPS_NAME(name) #name " "
#define TCH_FLOPS_FIELD(name) decltype(&exported::name) name = &exported::name;

// Rust checks the version and the names before it calls anything.
struct Functions {
  uint32_t table_version = kTableVersion;
#ifdef TCH_FLOPS_LINKED
  const char* names = TCH_FLOPS_FUNCTIONS(TCH_FLOPS_NAME) TCH_FLOPS_LINKED_FUNCTIONS(TCH_FLOPS_NAME);
  TCH_FLOPS_FUNCTIONS(TCH_FLOPS_FIELD)
  TCH_FLOPS_LINKED_FUNCTIONS(TCH_FLOPS_FIELD)
#else
  const char* names = TCH_FLOPS_FUNCTIONS(TCH_FLOPS_NAME);
  TCH_FLOPS_FUNCTIONS(TCH_FLOPS_FIELD)
#endif
};

extern "C" __attribute__((visibility("default"))) const Functions* tch_flops_functions() noexcept {
  static const Functions functions;
  return &functions;
}

}  // namespace tch_flops
