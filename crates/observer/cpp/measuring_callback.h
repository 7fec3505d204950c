// How Python's build hears of every operator: through a RecordFunction callback, as a profiler does.
//
// A dispatch key would be quicker, and would make `torch.compile` recompile.
#pragma once

#include "measurement.h"

namespace tch_flops {
namespace {

// libtorch numbers its own handles from 1.
constexpr at::CallbackHandle kCallbackHandle = uint64_t(TagKind::Time) << kTagIdBits;

// libtorch boxes each call that a callback may want, and most calls are parts of others. So the callback is off while
// those run. To switch it costs time too, so that is done only for operators that are known to have parts.
class Silence {
 public:
  static Silence& of_this_thread() {
    thread_local Silence silence;
    return silence;
  }

  // The parts of this call need not be heard of.
  void begin(const at::RecordFunction& range, const OperatorFacts& facts) {
    range_ = &range;
    facts_ = &facts;
    if (facts.is_known_to_have_parts.load(std::memory_order_relaxed)) turn_callback_off();
  }

  bool has_begun() const { return range_ != nullptr; }

  void note_part() {
    facts_->is_known_to_have_parts.store(true, std::memory_order_relaxed);
    turn_callback_off();
  }

  void end_if_it_began_with(const at::RecordFunction& range) {
    if (range_ != &range) return;
    range_ = nullptr;
    if (std::exchange(is_callback_off_, false)) at::reenableCallback(kCallbackHandle);
  }

 private:
  void turn_callback_off() {
    is_callback_off_ = true;
    at::disableCallback(kCallbackHandle);
  }

  const at::RecordFunction* range_ = nullptr;
  const OperatorFacts* facts_ = nullptr;
  bool is_callback_off_ = false;
};

[[gnu::flatten]] std::unique_ptr<at::ObserverContext> start_range(const at::RecordFunction& range) {
  on_this_thread([&](auto& measurement) {
    auto& silence = Silence::of_this_thread();
    if (C10_UNLIKELY(silence.has_begun())) return silence.note_part();
    const auto* facts = measurement.facts_cache.find(range);
    Stack stack(range.inputs().data(), range.inputs().size());
    if (!facts || stack.size() < facts->arguments) return;
    bool leaves_only_results = measurement.start(&range, *facts, top_of(stack, facts->arguments));
    if (leaves_only_results) silence.begin(range, *facts);
  });
  return nullptr;
}

[[gnu::flatten]] void end_range(const at::RecordFunction& range, at::ObserverContext*) {
  on_this_thread([&](auto& measurement) {
    auto& silence = Silence::of_this_thread();
    silence.end_if_it_began_with(range);
    const auto* facts = silence.has_begun() ? nullptr : measurement.facts_at_end(range);
    if (facts) measurement.end(&range, *facts, top_of(range.outputs(), facts->results));
  });
}

}  // namespace

void set_measuring_callback(bool on) {
  auto state = at::get_record_function_tls_();
  auto& entries = state.sorted_tls_callbacks_;
  entries.erase(std::remove_if(entries.begin(), entries.end(), [](auto& entry) { return entry.handle_ == kCallbackHandle; }), entries.end());
  auto callback = at::RecordFunctionCallback(start_range, end_range).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION});
  if (on) entries.emplace_back(callback, kCallbackHandle);
  at::set_record_function_tls_(state);
}

void measure_if_unrecorded(const c10::OperatorHandle& op, const torch::jit::Stack& stack, c10::function_ref<void()> run) {
  const auto* facts = find_facts(op);
  if (!facts) return run();
  MeasuredScope call(*facts, top_of(stack, facts->arguments));
  run();
  call.ends_with(top_of(stack, facts->results));
}

}  // namespace tch_flops
