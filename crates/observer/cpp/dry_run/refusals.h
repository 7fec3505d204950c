// How a dry run fails an operator. The messages come from Rust.
#pragma once

#include <mutex>
#include <set>

#include "../tags.h"

namespace tch_flops {

inline std::string describe(Refusal refusal, const std::string& op) {
  std::string message;
  linked_rust.refuse(refusal, slice_of(op), &message);
  return message;
}

[[noreturn]] inline void refuse(Refusal refusal, const std::string& op) { throw std::runtime_error(describe(refusal, op)); }

// A refusal that `dry_run` reports when it ends, for calls that cannot fail with a message or must not fail.
class DeferredRefusal {
 public:
  // Only the first is kept, since it may cause the others.
  void set(Refusal refusal, const std::string& op) { set(describe(refusal, op)); }

  void set(std::string message) {
    std::lock_guard lock(mutex_);
    if (message_.empty()) message_ = std::move(message);
  }

  std::string exchange(std::string message) {
    std::lock_guard lock(mutex_);
    return std::exchange(message_, std::move(message));
  }

 private:
  std::mutex mutex_;
  std::string message_;
};

// What a dry run answered without knowing. Each count that runs from then on lists it as a problem.
class Caveats {
 public:
  void add(Refusal caveat) {
    {
      std::lock_guard lock(mutex_);
      told_counts_.try_emplace(caveat);
      is_empty_ = false;
    }
    tell_counts();
  }

  void tell_counts() {
    if (is_empty_) return;
    std::lock_guard lock(mutex_);
    for (auto& [caveat, told] : told_counts_) {
      bool has_new_count = false;
      for (uint64_t count : count_tags().counts) has_new_count |= told.insert(count).second;
      if (has_new_count) describe(caveat, "");
    }
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_empty_{true};
  std::unordered_map<Refusal, std::set<uint64_t>> told_counts_;
};

}  // namespace tch_flops
