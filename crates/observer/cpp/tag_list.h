// Keeps a thread's list of tags where libtorch copies it to the autograd engine and to jit.fork.
//
// That is an entry of ThreadLocalDebugInfo, which is copied as one pointer. The engine copies a thread's state twice for
// each node, so a RecordFunction callback would add an allocation each time.
#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>

#include "versions.h"

namespace tch_flops {

using Tags = c10::SmallVector<uint64_t, 4>;

// Threads share it, so it never changes.
class TagList final : public c10::DebugInfoBase {
 public:
  explicit TagList(Tags tags) : tags(std::move(tags)) { ++alive_; }
  ~TagList() override { --alive_; }

  // Asking libtorch costs more than the rest of a kernel that finds no count.
  static bool is_any_alive() { return alive_.load(std::memory_order_relaxed) > 0; }

  // Null if this thread has no tag.
  static const TagList* of_this_thread() { return static_cast<const TagList*>(c10::ThreadLocalDebugInfo::get(kOwnDebugInfo)); }

  const Tags tags;

 private:
  static inline std::atomic<size_t> alive_{0};
};

using DebugEntry = c10::ThreadLocalDebugInfo;

struct DebugEntryFields {
  std::shared_ptr<c10::DebugInfoBase>& info;
  c10::DebugInfoKind& kind;
  std::shared_ptr<DebugEntry>& below;
};
DebugEntryFields fields_of(DebugEntry& entry);

// The fields are private. An explicit instantiation may name them all the same.
template <auto... kFields>
struct DefineFieldsOf {
  friend DebugEntryFields fields_of(DebugEntry& entry) { return {entry.*kFields...}; }
};
template struct DefineFieldsOf<&DebugEntry::info_, &DebugEntry::kind_, &DebugEntry::parent_info_>;

// Entries are a stack, and the profiler fails unless its own is on top when it stops. So ours goes at the bottom.
inline std::shared_ptr<DebugEntry> with_list_at_bottom(DebugEntry* top, std::shared_ptr<TagList> list) {
  if (top && fields_of(*top).kind != kOwnDebugInfo) {
    auto copy = std::make_shared<DebugEntry>(*top);
    fields_of(*copy).below = with_list_at_bottom(fields_of(*top).below.get(), std::move(list));
    return copy;
  }
  if (!list) return nullptr;
  auto bottom = std::make_shared<DebugEntry>();
  fields_of(*bottom).info = std::move(list);
  fields_of(*bottom).kind = kOwnDebugInfo;
  return bottom;
}

inline void replace_tags(Tags tags) {
  auto list = tags.empty() ? nullptr : std::make_shared<TagList>(std::move(tags));
  DebugEntry::_forceCurrentDebugInfo(with_list_at_bottom(DebugEntry::current().get(), std::move(list)));
}

}  // namespace tch_flops
