// Plans the kernel launches of CUDA and Triton: one launch for all spans with the same layout, and
// one thread block for each fixed-size *chunk* of a span. A block finds its span by binary search
// over Span::first_chunk.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <vector>

#include "span.h"

namespace lk {

// A reduction runs on at most this many blocks, which stride over the chunks. The order of the
// additions then does not depend on the device, and the memory for partial sums is bounded.
constexpr int64_t kSumBlocks = 2048;

// Slots per chunk: enough to amortize the search for the span, and few enough to balance the last
// wave of blocks. Compact state has half the bytes, so it gets twice the slots.
inline int chunk_size(Layout layout, bool is_reduction) {
  return is_reduction ? 16384 : layout.compact() ? 8192 : 4096;
}

struct Launch {
  Layout layout;
  int64_t first_span, spans, chunks, blocks;
  int64_t first_block;  // the total number of blocks in earlier launches
};

// Sorts `spans` by layout, and sets their `first_chunk`.
inline std::vector<Launch> plan_launches(std::span<Span> spans, bool is_reduction) {
  constexpr int64_t kMaxGrid = INT32_MAX;
  const auto by_layout = [](const Span& a, const Span& b) { return a.layout.bits < b.layout.bits; };
  if (!std::is_sorted(spans.begin(), spans.end(), by_layout)) {
    std::stable_sort(spans.begin(), spans.end(), by_layout);
  }
  std::vector<Launch> launches;
  int64_t blocks = 0;
  for (size_t i = 0; i < spans.size();) {
    Launch launch{spans[i].layout, static_cast<int64_t>(i), 0, 0, 0, blocks};
    const int chunk = chunk_size(launch.layout, is_reduction);
    for (; i < spans.size() && spans[i].layout.bits == launch.layout.bits; ++i, ++launch.spans) {
      spans[i].first_chunk = launch.chunks;
      launch.chunks += (spans[i].slots() + chunk - 1) / chunk;
    }
    if (launch.chunks > kMaxGrid)
      throw std::runtime_error(
          "too many elements for one GPU launch; pass fewer tensors to each call");
    launch.blocks = is_reduction ? std::min(launch.chunks, kSumBlocks) : launch.chunks;
    blocks += launch.blocks;
    launches.push_back(launch);
  }
  return launches;
}

inline int64_t total_blocks(const std::vector<Launch>& launches) {
  return launches.empty() ? 0 : launches.back().first_block + launches.back().blocks;
}

}  // namespace lk
