// The private fields of libtorch that the observer uses. If libtorch renames one, the build fails here.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ThreadLocalDebugInfo.h>

// Defines `name(owner)`, which gives a reference to the field. An explicit instantiation may name a private one.
#define TCH_FLOPS_PRIVATE_FIELD(name, Owner, field)              \
  inline auto& name(Owner& owner);                               \
  template <auto kField>                                         \
  struct Define_##name {                                         \
    friend auto& name(Owner& owner) { return owner.*kField; }    \
  };                                                             \
  template struct Define_##name<&std::remove_const_t<Owner>::field>

namespace tch_flops {

// These have no getter.
TCH_FLOPS_PRIVATE_FIELD(info_of, c10::ThreadLocalDebugInfo, info_);
TCH_FLOPS_PRIVATE_FIELD(info_kind_of, c10::ThreadLocalDebugInfo, kind_);
TCH_FLOPS_PRIVATE_FIELD(entry_below, c10::ThreadLocalDebugInfo, parent_info_);
TCH_FLOPS_PRIVATE_FIELD(definition_of, const c10::OperatorHandle, operatorDef_);

// The getters of these make a copy or a call, which would show in the cost of a small operator.
TCH_FLOPS_PRIVATE_FIELD(size_of, const c10::StorageImpl, size_bytes_);
TCH_FLOPS_PRIVATE_FIELD(autograd_meta_of, const c10::TensorImpl, autograd_meta_);

}  // namespace tch_flops

#undef TCH_FLOPS_PRIVATE_FIELD
