// Meta kernels for the operators that have none without Python. Their shapes come from Rust.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "carry.h"
#include "effects.h"
#include "values.h"
#include "versions.h"

namespace tch_flops {
namespace {

struct Result {
  int32_t like;
  int8_t dtype;
  std::vector<int64_t> shape;
};

struct ShapeKernel final : c10::OperatorKernel {
  explicit ShapeKernel(const void* op) : op(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto& schema = handle.schema();
    Arguments arguments(handle, *stack);
    Values values;
    for (size_t i = 0; i < arguments.size(); ++i) values.add(arguments[i]);
    std::vector<Result> shapes;
    TORCH_CHECK(rust.shape(op, values.slice(), &shapes) && shapes.size() == schema.returns().size(), schema.name(),
                ": the shapes of its arguments do not fit together");
    std::vector<at::Tensor> results, outs;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (schema.arguments()[i].is_out()) outs.push_back(arguments[i].toTensor());
    }
    for (const auto& shape : shapes) {
      results.push_back(results.size() < outs.size() ? outs[results.size()].resize_(shape.shape) : make(shape, arguments));
    }
    if (!kAttentionKeepsQueryLayout && schema.name() == "aten::_scaled_dot_product_flash_attention_for_cpu") {
      results[0] = at::empty(results[0].transpose(1, 2).sizes(), results[0].options()).transpose(1, 2);
    }
    torch::jit::drop(*stack, arguments.size());
    for (auto& result : results) stack->emplace_back(std::move(result));
  }

  // A result of its argument's shape has its layout too, which later calls of `view` depend on.
  static at::Tensor make(const Result& result, const Arguments& arguments) {
    if (result.like < 0) return {};
    at::Tensor like;
    each_tensor(arguments[result.like], [&](const at::Tensor& tensor) { like = tensor; });
    auto options = like.defined() ? like.options() : at::TensorOptions();
    if (result.dtype >= 0) options = options.dtype(static_cast<at::ScalarType>(result.dtype));
    options = options.device(at::kMeta);
    bool same = like.defined() && like.sizes() == at::IntArrayRef(result.shape);
    return same && keeps_layout(arguments) ? at::empty_like(like, options) : at::empty(result.shape, options);
  }

  // Convolutions and group norms make their input contiguous first.
  static bool keeps_layout(const Arguments& arguments) { return !arguments.find("groups") && !arguments.find("group"); }

  const void* op;
};

}  // namespace

void supply_shape(const c10::OperatorHandle& handle, const void* op) {
  using Key = c10::DispatchKey;
  if (handle.hasKernelForDispatchKey(Key::Meta)) return;
  // The composite kernel of an `_overrideable` operator only says that a backend must supply one.
  bool placeholder = handle.operator_name().name.find("_overrideable") != std::string::npos && !handle.schema().is_mutable();
  for (auto key : {Key::CompositeImplicitAutograd, Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional}) {
    if (handle.hasKernelForDispatchKey(key) && !placeholder) return;
  }
  register_kernel(handle, Key::Meta, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<ShapeKernel>(op)));
}

extern "C" void tf_add_shaped(void* results, Shaped shaped) noexcept {
  static_cast<std::vector<Result>*>(results)->push_back(
      {shaped.like, shaped.dtype, {shaped.shape.data, shaped.shape.data + shaped.shape.size}});
}

}  // namespace tch_flops
