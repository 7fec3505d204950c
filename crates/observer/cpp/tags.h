// Tags: state that follows a thread's work onto libtorch's own threads. They may be removed in any order.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "boundary.h"
#include "tag_list.h"

namespace tch_flops {

// Above autocast and autograd. It has what naming tch's weights needs, and is never turned on in Python. Excluding it
// hides a thread's operators from every count.
constexpr auto kNamingKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
// Sees every operator, for dry runs and checkpoints.
constexpr auto kEveryOpKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
// Sees every operator for the counts that measure. It is below those two, and above autocast. libtorch leaves it free.
constexpr auto kMeasuringKey = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKeySet kOurKeys{kNamingKey, kEveryOpKey};
// In a tensor's own keys, it marks a weight or what was computed from one: see following.h. It is autocast's key for a
// device that libtorch has no kernels for. So libtorch overlooks it when it asks for a tensor's type, and every thread
// excludes it until a count starts there.
constexpr auto kWeightKey = c10::DispatchKey::AutocastIPU;
constexpr auto kAutocastKeys = c10::autocast_dispatch_keyset - c10::DispatchKeySet(kWeightKey);

C10_ALWAYS_INLINE bool is_marked(const at::Tensor& tensor) { return tensor.key_set().has(kWeightKey); }

// A thread's own values are destroyed in the reverse order of their first use, so a guard in a `thread_local!` may be
// dropped after libtorch's state is. This is first used just after that, and so ends just before it.
class ThreadEnd {
 public:
  static bool has_come() { return has_come_; }

  static void watch() {
    DebugEntry::current();
    if (!kIsLinked) at::get_record_function_tls_();
    thread_local ThreadEnd end;
  }

 private:
  ~ThreadEnd() {
    has_come_ = true;
    for (auto key : {kNamingKey, kEveryOpKey, kMeasuringKey}) c10::impl::tls_set_dispatch_key_included(key, false);
    if (kIsLinked) c10::impl::tls_set_dispatch_key_excluded(kWeightKey, true);
  }
  static inline thread_local bool has_come_ = false;
};

C10_ALWAYS_INLINE const TagList* thread_tag_list() {
  return C10_LIKELY(TagList::is_any_alive() && !ThreadEnd::has_come()) ? TagList::of_this_thread() : nullptr;
}

// They last until this thread's tags change.
inline c10::ArrayRef<uint64_t> thread_tags() {
  const auto* list = thread_tag_list();
  return C10_LIKELY(list) ? c10::ArrayRef<uint64_t>(list->tags) : c10::ArrayRef<uint64_t>();
}

// So do these.
C10_ALWAYS_INLINE const CountTags& count_tags() {
  if (const auto* list = thread_tag_list(); C10_LIKELY(list)) return list->for_counting;
  static const auto* none = new CountTags;
  return *none;
}

inline bool has_tag(TagKind kind) {
  auto tags = thread_tags();
  return std::any_of(tags.begin(), tags.end(), [&](auto tag) { return kind_of(tag) == kind; });
}

// Python's build has it. It adds or removes the callback that hears of every operator.
void set_measuring_callback(bool on);

// Turns on just the dispatch keys that a thread with these tags needs.
inline void set_keys_for(const Tags& tags) {
  c10::DispatchKeySet wanted;
  for (auto tag : tags) {
    if (kind_of(tag) == TagKind::Count) wanted = wanted.add(kNamingKey);
    if (kind_of(tag) == TagKind::OlderViews) wanted = wanted.add(kWeightKey);
    if (kind_of(tag) >= TagKind::DryRun) wanted = wanted.add(kEveryOpKey);
    if (measures(tag)) wanted = wanted.add(kMeasuringKey);
  }
  bool has_count = wanted.has(kNamingKey);
  auto& keys = c10::impl::raw_local_dispatch_key_set;
  keys.set_included((keys.included() - kOurKeys.add(kWeightKey).add(kMeasuringKey)) | (has_count ? wanted : wanted.remove(kWeightKey)));
  keys.set_excluded(has_count ? keys.excluded().remove(kWeightKey) : keys.excluded().add(kWeightKey));
}

// Adds or removes a tag.
inline void set_tag(uint64_t tag, bool on) {
  if (ThreadEnd::has_come()) return;
  ThreadEnd::watch();
  auto before = thread_tags();
  Tags tags(before.begin(), before.end());
  if (on) {
    tags.push_back(tag);
  } else if (auto found = std::find(tags.begin(), tags.end(), tag); found != tags.end()) {
    tags.erase(found);
  }
  if constexpr (kIsLinked) {
    set_keys_for(tags);
  } else if (measures(tag)) {
    set_measuring_callback(std::any_of(tags.begin(), tags.end(), measures));
  }
  replace_tags(std::move(tags));
}

// Makes an object reachable from this thread and its helpers, for the life of this value.
template <class T, TagKind kKind>
class TaggedObject {
 public:
  explicit TaggedObject(std::shared_ptr<T> object) : tag_(uint64_t(kKind) << kTagIdBits | ++next_) {
    {
      std::lock_guard lock(mutex_);
      objects().emplace(tag_, std::move(object));
    }
    set_tag(tag_, true);
  }
  TaggedObject(const TaggedObject&) = delete;
  ~TaggedObject() {
    set_tag(tag_, false);
    std::unique_lock lock(mutex_);
    auto object = objects().extract(tag_);
    lock.unlock();
  }

  static std::shared_ptr<T> innermost() {
    auto tags = thread_tags();
    for (auto tag = tags.rbegin(); tag != tags.rend(); ++tag) {
      if (kind_of(*tag) != kKind) continue;
      thread_local std::pair<uint64_t, std::weak_ptr<T>> last;
      if (last.first != *tag) {
        std::lock_guard lock(mutex_);
        auto found = objects().find(*tag);
        last = {*tag, found == objects().end() ? nullptr : found->second};
      }
      return last.second.lock();
    }
    return nullptr;
  }

 private:
  // Never destroyed: libtorch's threads outlive static destructors.
  static auto& objects() {
    static auto* objects = new std::unordered_map<uint64_t, std::shared_ptr<T>>;
    return *objects;
  }
  static inline std::mutex mutex_;
  static inline std::atomic<uint64_t> next_{0};
  uint64_t tag_;
};

}  // namespace tch_flops
