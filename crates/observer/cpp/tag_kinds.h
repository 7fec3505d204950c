// What tags mean.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <optional>

namespace tch_flops {

using Tags = c10::SmallVector<uint64_t, 4>;

// The top byte of a tag.
enum class TagKind : uint8_t { Count = 0xF0, Recompute, ModuleLock, Time, Memory, Optimizer, OptimizerInBackward, OlderViews, DropIn, DryRun, Segment, ArgumentTap };

constexpr int kTagIdBits = 56;

inline TagKind kind_of(uint64_t tag) { return static_cast<TagKind>(tag >> kTagIdBits); }

inline bool measures(uint64_t tag) { return kind_of(tag) == TagKind::Time || kind_of(tag) == TagKind::Memory; }

// A thread's tags, as far as counting needs them.
struct CountTags {
  explicit CountTags(c10::ArrayRef<uint64_t> tags = {}) {
    for (auto tag : tags) {
      auto kind = kind_of(tag);
      if (kind == TagKind::Count) counts.push_back(tag);
      if (kind == TagKind::Optimizer || kind == TagKind::OptimizerInBackward) optimizer = kind;
      is_recompute |= kind == TagKind::Recompute;
      is_dry_run |= kind == TagKind::DryRun;
      is_measured |= measures(tag);
      looks_for_older_views |= kind == TagKind::OlderViews;
    }
  }

  bool is_recompute = false, is_dry_run = false, is_measured = false, looks_for_older_views = false;
  std::optional<TagKind> optimizer;
  Tags counts;
};

}  // namespace tch_flops
