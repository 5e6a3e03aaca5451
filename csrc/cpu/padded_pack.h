// A zero-padded copy of one pack of every stream. It lets the loop for whole packs also serve the
// end of a span, and rows that end inside a quantization group.
#pragma once

#include "../visit.h"

namespace lk::cpu {
namespace {  // keeps the linker from merging copies for different instruction sets

// memcpy for a few hundred bytes, where a call, or GCC's `rep movs`, takes longer than the copy.
template <int kChunk = 32>
LK_INLINE void copy_short(char* to, const char* from, int bytes) {
  if (bytes >= kChunk) {
    for (int done = 0; done < bytes - kChunk; done += kChunk)
      memcpy(to + done, from + done, kChunk);
    memcpy(to + bytes - kChunk, from + bytes - kChunk, kChunk);
  } else if constexpr (kChunk > 1) {
    copy_short<kChunk / 2>(to, from, bytes);
  }
}

template <class Rule, class Pack>
class PaddedPack {
  static constexpr int kSize = Pack::kSize;

 public:
  // Copies `count` slots of the span, from `slot` on. Zeros follow to the end of the last step, or
  // for a quantized layout to the end of the pack.
  PaddedPack(const PreparedSpan<Rule>& span, Layout layout, int64_t slot, int count)
      : layout_(layout), groups_(round_up(count, kGroupSize) / kGroupSize) {
    for (int done = 0; done < count; done += round_up(rows_[row_count_++].count, kGroupSize))
      rows_[row_count_] = span.cursor_in_row(slot + done, count - done);
    for (int s = 0; s < kNumStreams; ++s) data[s] = buffers_[s];
    if (count < kSize && layout.has_quantized()) zero_from(count);
    for_each_piece<Rule::kReads>([](char* copy, char* original, int bytes) LK_LAMBDA {
      copy_short(copy, original, bytes);
      copy_short(copy + bytes, kZeros, kPadding);  // the next row overwrites any excess
    });
  }

  void copy_back() {
    for_each_piece<Rule::kWrites>([](char* copy, char* original, int bytes)
                                      LK_LAMBDA { copy_short(original, copy, bytes); });
  }

  void* data[kNumStreams];

 private:
  static constexpr char kZeros[kSize * sizeof(float)] = {};
  // In bytes: enough to complete a row's last group, a step, or the scales.
  static constexpr int kPadding =
      (Pack::kStepSize > kGroupSize ? Pack::kStepSize : kGroupSize) * sizeof(float);

  // Zeroes the slots from `first` on.
  void zero_from(int first) {
    for (int s = 0; s <= kCorrection; ++s) {
      const int bytes = layout_.has(s) ? bytes_of(layout_.format(s)) : 0;
      copy_short(buffers_[s] + first * bytes, kZeros, (kSize - first) * bytes);
    }
  }

  // Calls `body(copy, original, bytes)` for each stream's part of each row, and for its scales.
  template <unsigned kSet, class Body>
  LK_INLINE void for_each_piece(Body body) {
    LK_UNROLL
    for (int s = 0; s <= kCorrection; ++s) {
      if (!(kSet >> s & 1) || !layout_.has(s)) continue;
      const int bytes = bytes_of(layout_.format(s));
      for (const Cursor* row = rows_; row < rows_ + row_count_; ++row) {
        body(buffers_[s] + (row->slot - rows_->slot) * bytes,
             static_cast<char*>(row->data[s]) + row->index * bytes, row->count * bytes);
      }
      if (kQuantizable >> s & 1 && layout_.format(s) == kQuantized8)
        body(buffers_[scale_stream(s)], reinterpret_cast<char*>(rows_->scales(s)), groups_);
    }
  }

  const Layout layout_;
  const int groups_;
  int row_count_ = 0;
  Cursor rows_[kSize / kGroupSize];
  alignas(64) char buffers_[kNumStreams][kSize * sizeof(float) + kPadding];
};

}  // namespace
}  // namespace lk::cpu
