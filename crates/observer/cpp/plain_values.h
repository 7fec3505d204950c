// The values of an unboxed call, for the arguments whose values need no owner.
#pragma once

#include <array>

#include "values.h"

namespace tch_flops {

// A subclass in Python may have a layout of its own. An undefined tensor makes the operator fail before it is read.
inline bool has_plain_value(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kNotDense{Key::Sparse, Key::SparseCsr, Key::NestedTensor, Key::MkldnnCPU, Key::Python};
  return !tensor.key_set().has_any(kNotDense);
}
inline bool has_plain_value(const std::optional<at::Tensor>& tensor) { return !tensor || has_plain_value(*tensor); }
inline bool has_plain_value(const at::Scalar& scalar) { return !scalar.isSymbolic(); }
inline bool has_plain_value(double) { return true; }
inline bool has_plain_value(std::optional<double>) { return true; }

inline Value plain_value(const at::Tensor& tensor) { return dense_value(tensor); }
inline Value plain_value(const std::optional<at::Tensor>& tensor) { return tensor && tensor->defined() ? dense_value(*tensor) : Value(); }
inline Value plain_value(const at::Scalar& scalar) { return scalar_value(scalar); }
inline Value plain_value(bool flag) { return int_value(flag); }
inline Value plain_value(double number) { return float_value(number); }
inline Value plain_value(std::optional<double> number) { return number ? float_value(*number) : Value(); }

inline std::array<Value, 1> plain_results(const at::Tensor& result) { return {dense_value(result)}; }
template <class... Tensors>
std::array<Value, sizeof...(Tensors)> plain_results(const std::tuple<Tensors...>& results) {
  return std::apply([](const auto&... result) { return std::array{result.defined() ? dense_value(result) : Value()...}; }, results);
}

}  // namespace tch_flops
