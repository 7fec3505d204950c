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
// those run.
class Silence {
 public:
  static Silence& of_this_thread() {
    thread_local Silence silence;
    return silence;
  }

  void begin(const at::RecordFunction& range) {
    range_ = &range;
    at::disableCallback(kCallbackHandle);
  }

  void end_if_it_began_with(const at::RecordFunction& range) {
    if (range_ != &range) return;
    range_ = nullptr;
    at::reenableCallback(kCallbackHandle);
  }

 private:
  const at::RecordFunction* range_ = nullptr;
};

std::unique_ptr<at::ObserverContext> start_range(const at::RecordFunction& range) {
  on_this_thread([&](auto& measurement) {
    const auto* facts = measurement.facts_cache.find(range);
    Stack stack(range.inputs().data(), range.inputs().size());
    if (!facts || stack.size() < facts->arguments) return;
    bool leaves_only_results = measurement.start(&range, *facts, top_of(stack, facts->arguments));
    if (leaves_only_results) Silence::of_this_thread().begin(range);
  });
  return nullptr;
}

void end_range(const at::RecordFunction& range, at::ObserverContext*) {
  on_this_thread([&](auto& measurement) {
    Silence::of_this_thread().end_if_it_began_with(range);
    if (const auto* facts = measurement.facts_at_end(range)) measurement.end(&range, *facts, top_of(range.outputs(), facts->results));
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
