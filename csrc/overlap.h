// Finds tensors that overlap in memory, which an in-place kernel would corrupt.
#pragma once

#include <algorithm>
#include <vector>

#include "tensor_view.h"

namespace lk {

// The bytes that one tensor occupies.
struct MemoryRange {
  const char *begin, *end;
  ArgumentName name;
  bool written;

  static MemoryRange of(const TensorView& view, bool written) {
    // Non-dense views may interleave without overlapping, so only their first element is counted.
    const int64_t count = view.dense ? view.count : 1;
    return {view.data, view.data + count * view.components * bytes_of(view.format), view.name,
            written};
  }
};

// Sorts `ranges`, and calls `report(a, b)` for overlaps in which at least one side is written.
// Every range that has such an overlap appears in at least one call.
template <class Report>
void find_overlaps(std::vector<MemoryRange>& ranges, Report report) {
  const auto earlier = [](const MemoryRange& a, const MemoryRange& b) { return a.begin < b.begin; };
  if (!std::ranges::is_sorted(ranges, earlier)) std::ranges::stable_sort(ranges, earlier);
  const MemoryRange *furthest = nullptr, *furthest_written = nullptr;
  for (const MemoryRange& range : ranges) {
    if (range.begin == range.end) continue;
    const MemoryRange* earlier_range = range.written ? furthest : furthest_written;
    if (earlier_range && range.begin < earlier_range->end) report(range, *earlier_range);
    if (!furthest || range.end > furthest->end) furthest = &range;
    if (range.written) furthest_written = &range;
  }
}

inline void check_no_overlaps(std::vector<MemoryRange>& ranges) {
  find_overlaps(ranges, [](const MemoryRange& a, const MemoryRange& b) {
    fail(a.name, " shares memory with ", b.name, ", and one of them is written; clone one of them");
  });
}

// An immutable set of addresses, with a fast test for intersection.
class IntervalSet {
 public:
  IntervalSet() = default;

  // `ranges` must be sorted. Padding up to a 64-byte boundary counts as occupied, so that a flat
  // buffer becomes one interval.
  explicit IntervalSet(const std::vector<MemoryRange>& ranges) {
    for (const MemoryRange& range : ranges) {
      const auto begin = address(range.begin), end = address(range.end);
      if (begin == end) continue;
      if (!ends_.empty() && begin <= (ends_.back() + 63) / 64 * 64) {
        ends_.back() = std::max(ends_.back(), end);
      } else {
        begins_.push_back(begin), ends_.push_back(end);
      }
    }
  }

  bool intersects(const MemoryRange& range) const {
    if (begins_.empty() || range.begin == range.end) return false;
    size_t last = 0;  // the last interval that begins before the range ends
    for (size_t count = begins_.size(); count > 1; count -= count / 2) {
      last += begins_[last + count / 2] < address(range.end) ? count / 2 : 0;
    }
    return begins_[last] < address(range.end) && address(range.begin) < ends_[last];
  }

 private:
  static uintptr_t address(const char* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  std::vector<uintptr_t> begins_, ends_;
};

}  // namespace lk
