// A zero-padded copy of one pack of every stream. It lets the loop for whole packs also serve the
// end of a span, and rows that end inside a quantization group.
#pragma once

#include "../visit.h"

namespace lk::cpu {
namespace {  // keeps the linker from merging copies for different instruction sets

template <class Rule, int kSize>
class PaddedPack {
 public:
  // Copies `count` slots of the span, from `slot` on.
  LK_INLINE PaddedPack(const PreparedSpan<Rule>& span, Layout layout, int64_t slot, int count)
      : span_(span), layout_(layout), groups_((count + kGroupSize - 1) / kGroupSize) {
    for (int done = 0; done < count; done += round_up(rows_[row_count_++].count, kGroupSize))
      rows_[row_count_] = span.cursor_in_row(slot + done, count - done);
    for (int s = 0; s < kNumStreams; ++s) data[s] = buffers_[s];
    for_each_stream(Rule::kReads, [&](int s, int bytes) LK_LAMBDA {
      memset(buffers_[s], 0, kSize * bytes);
      if (bytes == 1) memset(buffers_[scale_stream(s)], 0, kSize / kGroupSize);
    });
    for_each_piece(Rule::kReads, [](char* copy, void* original, int bytes)
                                     LK_LAMBDA { memcpy(copy, original, bytes); });
  }

  LK_INLINE void copy_back() {
    for_each_piece(Rule::kWrites, [](char* copy, void* original, int bytes)
                                      LK_LAMBDA { memcpy(original, copy, bytes); });
  }

  void* data[kNumStreams];

 private:
  // Calls `body(stream, bytes for each element)` for the streams of the set that the layout has.
  template <class Body>
  LK_INLINE void for_each_stream(unsigned streams, Body body) const {
    for (int s = 0; s <= kCorrection; ++s) {
      if (streams >> s & 1 && layout_.has(s)) body(s, bytes_of(layout_.format(s)));
    }
  }

  // Calls `body(copy, original, bytes)` for each stream's part of each row, and for its scales.
  template <class Body>
  LK_INLINE void for_each_piece(unsigned streams, Body body) {
    for_each_stream(streams, [&](int s, int bytes) LK_LAMBDA {
      for (const Cursor* row = rows_; row < rows_ + row_count_; ++row) {
        body(buffers_[s] + (row->slot - rows_->slot) * bytes,
             static_cast<char*>(span_.data[s]) + row->index * bytes, row->count * bytes);
      }
      if (bytes == 1) body(buffers_[scale_stream(s)], rows_->scales(s), groups_);
    });
  }

  const PreparedSpan<Rule>& span_;
  const Layout layout_;
  const int groups_;
  int row_count_ = 0;
  Cursor rows_[kSize / kGroupSize];
  alignas(64) char buffers_[kNumStreams][kSize * sizeof(float)];
};

}  // namespace
}  // namespace lk::cpu
