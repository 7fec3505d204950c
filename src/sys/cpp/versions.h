// Everything that differs between the supported libtorch versions, 2.4 to 2.15.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/version.h>

static_assert(TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 4,
              "tch-flops needs libtorch 2.4 or later; point LIBTORCH at the version that your tch expects");

namespace tch_flops {

// Autograd nodes are held by shared_ptr in 2.4 and by intrusive_ptr in 2.15.
using NodePtr = decltype(torch::autograd::get_current_node());

// Whether CPU attention lays its output out as its query is, or always as [batch, length, head, size].
constexpr bool kAttentionKeepsQueryLayout = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 7;

}  // namespace tch_flops
