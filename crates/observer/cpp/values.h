// Turns libtorch's arguments into the plain values that formulas read.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/native/quantized/PackedParams.h>
#include <ATen/ops/bincount.h>

#include <cstring>
#include <forward_list>

#include "tags.h"

namespace tch_flops {

inline bool is_dense(const at::Tensor& tensor) { return tensor.defined() && !tensor.is_nested() && tensor.layout() == at::kStrided; }

// The value of an ordinary tensor, which needs no owner.
C10_ALWAYS_INLINE Value dense_value(const at::Tensor& tensor) {
  auto sizes = tensor.sizes();
  return {Value::Dense, static_cast<int8_t>(tensor.scalar_type()), is_marked(tensor), 0, {sizes.data(), sizes.size()}, {}, &tensor};
}

inline Value int_value(int64_t number) {
  Value value;
  value.kind = Value::Int;
  value.number = number;
  return value;
}

inline Value float_value(double number) {
  Value value;
  value.kind = Value::Float;
  std::memcpy(&value.number, &number, sizeof number);
  return value;
}

C10_ALWAYS_INLINE Value scalar_value(const c10::Scalar& scalar) {
  if (scalar.isIntegral(/*includeBool=*/true)) return int_value(scalar.toLong());
  return scalar.isFloatingPoint() ? float_value(scalar.toDouble()) : Value();
}

// The values of one call, and the owner of all that they point to but for the arguments themselves.
class Values {
 public:
  Slice<Value> slice() const { return {values_.data(), values_.size()}; }

  void add(const c10::IValue& value) { values_.push_back(of(value)); }

  // As `add`, but a tensor of sequence lengths or offsets is read, which waits for its device.
  void add(const c10::IValue& value, const c10::Argument& argument) {
    const auto& name = argument.name();
    bool lengths = name == "offs" || name == "seqused_k" || name == "seqlen_k" ||
                   name.rfind("cum_seq_", 0) == 0 || name.rfind("cu_seqlens_", 0) == 0;
    if (lengths && value.isTensor() && value.toTensor().defined() && !value.toTensor().is_meta()) {
      values_.push_back(read(value.toTensor()));
    } else {
      add(value);
    }
  }

  // The cost of a product of two sparse matrices depends on where their non-zeros are.
  void add_sparse_patterns() {
    auto sparse = [](const Value& value) { return value.kind == Value::Sparse && value.ints.size == 2; };
    if (std::count_if(values_.begin(), values_.end(), sparse) < 2) return;
    for (auto& value : values_) {
      if (!sparse(value) || value.tensor->is_meta()) continue;
      auto indices = value.tensor->detach().to_sparse()._indices();
      if (indices.size(0) != 2) continue;
      auto& lines = lists_.emplace_front();
      for (int dim : {0, 1}) lines.push_back(read(at::bincount(indices[dim], {}, value.ints.data[dim])));
      value.items = {lines.data(), lines.size()};
    }
  }

 private:
  Slice<int64_t> keep(std::vector<int64_t> ints) {
    auto& kept = ints_.emplace_front(std::move(ints));
    return {kept.data(), kept.size()};
  }

  Value read(const at::Tensor& tensor) {
    auto ints = tensor.to(at::kCPU, at::kLong).contiguous();
    const auto* data = ints.const_data_ptr<int64_t>();
    Value value;
    value.kind = Value::Ints;
    value.ints = keep({data, data + ints.numel()});
    return value;
  }

  Value of_tensor(const at::Tensor& tensor) {
    Value value;
    if (!tensor.defined()) return value;
    if (tensor.is_nested()) {
      auto shapes = tensor._nested_tensor_size();
      auto ints = shapes.dim() == 2 ? read(shapes).ints : Slice<int64_t>();
      return {Value::Nested, static_cast<int8_t>(tensor.scalar_type()), true, tensor.dim() - 1, ints, {}, &tensor};
    }
    value = dense_value(tensor);
    if (C10_UNLIKELY(tensor.layout() != at::kStrided && tensor.layout() != at::kMkldnn)) {
      value.kind = Value::Sparse;
      value.number = (tensor.is_sparse() ? tensor._values() : tensor.detach().values()).numel();
    }
    return value;
  }

  // A quantized convolution hides its filter in an object. Unpacking copies it, so that is done once.
  Value of_packed(const c10::intrusive_ptr<c10::ivalue::Object>& object) {
    struct Filter {
      c10::weak_intrusive_ptr<c10::ivalue::Object> owner;
      std::vector<int64_t> shape;
    };
    constexpr size_t kMostFilters = 4096;  // far more than one model has, so only those of dead models are dropped
    thread_local std::unordered_map<const void*, Filter> filters;
    Value value;
    auto found = filters.find(object.get());
    if (found == filters.end()) {
      auto name = object->name();
      bool flat = name.find("Conv2dPackedParamsBase") != std::string::npos;
      if (!flat && name.find("Conv3dPackedParamsBase") == std::string::npos) return value;
      auto packed = object->getSlot(0).toCapsule();
      auto filter = std::get<0>(flat ? static_cast<ConvPackedParamsBase<2>*>(packed.get())->unpack()
                                     : static_cast<ConvPackedParamsBase<3>*>(packed.get())->unpack());
      if (filters.size() >= kMostFilters) filters.clear();
      Filter entry{c10::weak_intrusive_ptr<c10::ivalue::Object>(object), filter.sizes().vec()};
      found = filters.emplace(object.get(), std::move(entry)).first;
    }
    value.kind = Value::Dense;
    value.dtype = static_cast<int8_t>(at::kQInt8);
    value.ints = keep(found->second.shape);
    return value;
  }

  Value of(const c10::IValue& boxed) {
    if (boxed.isTensor()) return of_tensor(boxed.toTensor());
    if (boxed.isInt() || boxed.isBool() || boxed.isDouble()) return scalar_value(boxed.toScalar());
    if (boxed.isObject()) return of_packed(boxed.toObject());
    Value value;
    if (!boxed.isList()) return value;
    auto items = boxed.toListRef();
    if (std::all_of(items.begin(), items.end(), [](auto& item) { return item.isInt() || item.isBool(); })) {
      std::vector<int64_t> ints;
      ints.reserve(items.size());
      for (const auto& item : items) ints.push_back(item.isInt() ? item.toInt() : item.toBool());
      value.kind = Value::Ints;
      value.ints = keep(std::move(ints));
    } else {
      auto& list = lists_.emplace_front();
      for (const auto& item : items) list.push_back(of(item));
      value.kind = Value::List;
      value.items = {list.data(), list.size()};
    }
    return value;
  }

  c10::SmallVector<Value, 12> values_;
  std::forward_list<std::vector<int64_t>> ints_;
  std::forward_list<std::vector<Value>> lists_;
};

}  // namespace tch_flops
