// The memory that a call touches, to find tensors that overlap.
#pragma once

#include <algorithm>
#include <vector>

#include "view.h"

namespace lk {

struct Claim {
  const char *begin, *end;
  Name name;
  bool written;

  static Claim of(const View& view, bool written) {
    // Views with gaps may interleave without touching, so only their first element is claimed.
    const int64_t count = view.dense ? view.count : 1;
    return {view.data, view.data + count * view.parts * bytes_of(view.format), view.name, written};
  }
};

// Sorts the claims, and calls `clash(a, b)` for overlaps in which one of the two is written. Every
// claim that has such an overlap is in at least one call.
template <class Clash>
void find_clashes(std::vector<Claim>& claims, Clash clash) {
  const auto earlier = [](const Claim& a, const Claim& b) { return a.begin < b.begin; };
  if (!std::ranges::is_sorted(claims, earlier)) std::ranges::stable_sort(claims, earlier);
  const Claim *furthest = nullptr, *furthest_written = nullptr;
  for (const Claim& claim : claims) {
    if (claim.begin == claim.end) continue;
    const Claim* rival = claim.written ? furthest : furthest_written;
    if (rival && claim.begin < rival->end) clash(claim, *rival);
    if (!furthest || claim.end > furthest->end) furthest = &claim;
    if (claim.written) furthest_written = &claim;
  }
}

inline void refuse_clashes(std::vector<Claim>& claims) {
  find_clashes(claims, [](const Claim& a, const Claim& b) {
    refuse(a.name, " shares memory with ", b.name, ", and one of them is written");
  });
}

// A set of addresses that is asked about far more often than it changes.
class Territory {
 public:
  Territory() = default;

  // The claims are sorted. Padding up to a 64-byte boundary counts as claimed, so that a flat
  // buffer is one interval.
  explicit Territory(const std::vector<Claim>& claims) {
    for (const Claim& claim : claims) {
      const auto begin = address(claim.begin), end = address(claim.end);
      if (begin == end) continue;
      if (!ends_.empty() && begin <= (ends_.back() + 63) / 64 * 64) {
        ends_.back() = std::max(ends_.back(), end);
      } else {
        begins_.push_back(begin), ends_.push_back(end);
      }
    }
  }

  bool touches(const Claim& claim) const {
    if (begins_.empty() || claim.begin == claim.end) return false;
    size_t last = 0;  // the last interval that begins before the claim ends
    for (size_t count = begins_.size(); count > 1; count -= count / 2) {
      last += begins_[last + count / 2] < address(claim.end) ? count / 2 : 0;
    }
    return begins_[last] < address(claim.end) && address(claim.begin) < ends_[last];
  }

 private:
  static uintptr_t address(const char* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  std::vector<uintptr_t> begins_, ends_;
};

}  // namespace lk
