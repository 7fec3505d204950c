// Everything that differs between the supported libtorch versions, 2.4 to 2.15.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/function.h>
#include <torch/version.h>

static_assert(TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 4,
              "tch-flops needs libtorch 2.4 or later; point LIBTORCH at the version that your tch expects");

namespace tch_flops {

// Autograd nodes are held by shared_ptr in 2.4 and by intrusive_ptr in 2.15.
using NodePtr = decltype(torch::autograd::get_current_node());

template <class Node, class... Args>
NodePtr make_node(Args&&... args) {
  if constexpr (std::is_same_v<NodePtr, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Node>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
}

// A kind of ThreadLocalDebugInfo that libtorch does not use. Kinds are numbers in 2.4, and addresses of names in 2.15.
inline constexpr std::string_view kOwnDebugInfoName = "tch-flops";
template <class Kind>
constexpr Kind own_debug_info() {
  if constexpr (std::is_enum_v<Kind>) {
    return static_cast<Kind>(0xF0);
  } else {
    return Kind(&kOwnDebugInfoName);
  }
}
inline constexpr auto kOwnDebugInfo = own_debug_info<c10::DebugInfoKind>();

// From 2.10 the old getters throw in a process that has used the new settings, while the new ones follow both.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
inline bool cuda_allows_tf32(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}
inline bool cublas_allows_tf32() { return cuda_allows_tf32(at::Float32Op::MATMUL); }
inline bool cudnn_convolution_allows_tf32() { return cuda_allows_tf32(at::Float32Op::CONV); }
inline bool cudnn_rnn_allows_tf32() { return cuda_allows_tf32(at::Float32Op::RNN); }

// Allows what was not allowed, for as long as it lives.
class CublasTf32Allowed {
 public:
  CublasTf32Allowed() { set(at::Float32Precision::TF32); }
  CublasTf32Allowed(const CublasTf32Allowed&) = delete;
  // A setting that was inherited reads the same as one that was made, and is left to be inherited again.
  ~CublasTf32Allowed() {
    set(at::Float32Precision::NONE);
    if (get() != before_) set(before_);
  }

 private:
  static at::Float32Precision get() { return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL); }
  static void set(at::Float32Precision precision) { at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL, precision); }
  at::Float32Precision before_ = get();
};
#else
inline bool cublas_allows_tf32() { return at::globalContext().allowTF32CuBLAS(); }
inline bool cudnn_convolution_allows_tf32() { return at::globalContext().allowTF32CuDNN(); }
inline bool cudnn_rnn_allows_tf32() { return at::globalContext().allowTF32CuDNN(); }

struct CublasTf32Allowed {
  CublasTf32Allowed() { at::globalContext().setAllowTF32CuBLAS(true); }
  CublasTf32Allowed(const CublasTf32Allowed&) = delete;
  ~CublasTf32Allowed() { at::globalContext().setAllowTF32CuBLAS(false); }
};
#endif

// Whether a CUDA graph is recording the stream's work, which then does not run. Older versions cannot be asked.
template <class Stream>
auto is_capturing(const Stream& stream, int) -> decltype(stream.is_capturing()) { return stream.is_capturing(); }
template <class Stream>
bool is_capturing(const Stream&, long) { return false; }
inline bool is_capturing(const c10::Stream& stream) { return is_capturing(stream, 0); }

// Waits for all of a device's streams. It throws if the backend cannot.
inline void synchronize_device(c10::Device device) {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 6
  const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
  backend->synchronizeDevice((device.has_index() ? device : backend->getDevice()).index());
#else
  TORCH_CHECK(false, "this libtorch cannot wait for ", device);
#endif
}

// Whether CPU attention lays its output out as its query is, or always as [batch, length, head, size].
constexpr bool kAttentionKeepsQueryLayout = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 7;

}  // namespace tch_flops
