// What measuring needs to know of an operator, worked out at its first call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include <unordered_map>

#include "registration.h"
#include "tags.h"

namespace tch_flops {

// What every call reads comes first, and fits in one cache line.
struct alignas(64) OperatorFacts {
  MeasuredOperator rust_side;
  bool writes_any;
  bool is_libtorchs;
  bool is_composite;                  // of libtorch's own, whose work is all in other operators
  bool makes_its_results;             // none is an argument, or a view of one
  mutable std::atomic<bool> is_known_to_have_parts{false};  // see measuring_callback.h
  c10::DispatchKeySet autocast_keys;  // those on which it has a kernel
  size_t arguments, results;
  c10::SmallVector<bool, 16> writes;  // by argument
};

inline bool is_libtorchs(const c10::OperatorHandle& op) { return op.schema().name().rfind("aten::", 0) == 0; }

inline bool is_libtorchs_composite(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  constexpr Key kWithWorkOfTheirOwn[] = {Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional, Key::CPU, Key::CUDA};
  auto has_kernel = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  return is_libtorchs(op) && has_kernel(Key::CompositeImplicitAutograd) && std::none_of(std::begin(kWithWorkOfTheirOwn), std::end(kWithWorkOfTheirOwn), has_kernel);
}

inline std::unique_ptr<const OperatorFacts> facts_of(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  auto owner = std::make_unique<OperatorFacts>();
  auto& facts = *owner;
  facts.arguments = schema.arguments().size();
  facts.results = schema.returns().size();
  for (const auto& argument : schema.arguments()) facts.writes.push_back(argument.alias_info() && argument.alias_info()->isWrite());
  facts.writes_any = schema.is_mutable();
  facts.is_libtorchs = is_libtorchs(op);
  facts.is_composite = is_libtorchs_composite(op);
  for (auto key : kAutocastKeys) {
    if (op.hasKernelForDispatchKey(key)) facts.autocast_keys = facts.autocast_keys.add(key);
  }
  facts.makes_its_results = true;
  bool is_view = op.hasTag(at::Tag::inplace_view);
  for (const auto& result : schema.returns()) {
    facts.makes_its_results &= !result.alias_info();
    is_view |= result.alias_info() && !result.alias_info()->isWrite();
  }
  facts.rust_side = rust.describe_measured(slice_of(schema.name()), is_view, facts.writes_any);
  return owner;
}

// One thread's way to the facts, which takes no lock once it has met an operator.
class FactsCache {
 public:
  // Null for a range that is no operator's, such as that of an `autograd.Function`.
  const OperatorFacts* find(const at::RecordFunction& range) {
    const auto* known = at_address(range.name());
    if (C10_LIKELY(known)) return known;
    auto name = range.operator_name();
    auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    return op ? add(*op) : nullptr;
  }

  const OperatorFacts* find(const c10::OperatorHandle& op) {
    const auto* known = at_address(op.schema().name().c_str());
    return known ? known : add(op);
  }

 private:
  const OperatorFacts* at_address(const char* name) {
    auto removed = operators_removed.load(std::memory_order_relaxed);
    if (C10_UNLIKELY(std::exchange(operators_removed_, removed) != removed)) by_address_.clear();
    auto found = by_address_.find(name);
    return found != by_address_.end() ? found->second : nullptr;
  }

  C10_NOINLINE const OperatorFacts* add(const c10::OperatorHandle& op) {
    // Never destroyed, since libtorch's threads outlive static objects.
    static auto& by_schema = *new std::unordered_map<std::string, std::unique_ptr<const OperatorFacts>>;
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    auto schema = c10::toString(op.schema());
    if (!by_schema.count(schema)) by_schema.emplace(schema, facts_of(op));
    return by_address_[op.schema().name().c_str()] = by_schema.at(schema).get();
  }

  // An operator's name lies in its schema, so the address tells overloads apart. Once an operator has been removed,
  // it may be used again for another name.
  ska::flat_hash_map<const char*, const OperatorFacts*> by_address_;
  uint64_t operators_removed_ = 0;
};

}  // namespace tch_flops
