// Keeps a thread's list of tags where libtorch copies it to the autograd engine and to jit.fork.
//
// That is an entry of ThreadLocalDebugInfo, which is copied as one pointer. The engine copies a thread's state twice for
// each node, so a RecordFunction callback would add an allocation each time.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>

#include "private_fields.h"
#include "tag_kinds.h"
#include "versions.h"

namespace tch_flops {

// How many tag lists have `OlderViews`, plus how many threads have `awaits_a_use_of_weights` set. While it is 0, the
// shortcuts in following.h read no state of their thread.
inline std::atomic<size_t> reasons_to_follow_closely{0};

// Threads share it, so it never changes.
class TagList final : public c10::DebugInfoBase {
 public:
  explicit TagList(Tags given) : for_counting(given), tags(std::move(given)) {
    ++alive_;
    if (for_counting.looks_for_older_views) ++reasons_to_follow_closely;
  }
  ~TagList() override {
    --alive_;
    if (for_counting.looks_for_older_views) --reasons_to_follow_closely;
  }

  // Asking libtorch costs more than the rest of a kernel that finds no count.
  static bool is_any_alive() { return alive_.load(std::memory_order_relaxed) > 0; }

  // Null if this thread has no tag.
  static const TagList* of_this_thread() { return static_cast<const TagList*>(c10::ThreadLocalDebugInfo::get(kOwnDebugInfo)); }

  const CountTags for_counting;
  const Tags tags;

 private:
  static inline std::atomic<size_t> alive_{0};
};

using DebugEntry = c10::ThreadLocalDebugInfo;

// Entries are a stack, and the profiler fails unless its own is on top when it stops. So ours goes at the bottom.
inline std::shared_ptr<DebugEntry> with_list_at_bottom(DebugEntry* top, std::shared_ptr<TagList> list) {
  if (top && info_kind_of(*top) != kOwnDebugInfo) {
    auto copy = std::make_shared<DebugEntry>(*top);
    entry_below(*copy) = with_list_at_bottom(entry_below(*top).get(), std::move(list));
    return copy;
  }
  if (!list) return nullptr;
  auto bottom = std::make_shared<DebugEntry>();
  info_of(*bottom) = std::move(list);
  info_kind_of(*bottom) = kOwnDebugInfo;
  return bottom;
}

inline void replace_tags(Tags tags) {
  auto list = tags.empty() ? nullptr : std::make_shared<TagList>(std::move(tags));
  DebugEntry::_forceCurrentDebugInfo(with_list_at_bottom(DebugEntry::current().get(), std::move(list)));
}

}  // namespace tch_flops
