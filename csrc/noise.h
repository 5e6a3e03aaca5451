// The noise for stochastic rounding: a fraction of 32 bits for each slot of a span, in each step.
#pragma once

#include "span.h"

namespace lk {

// A 32-bit integer hash, with Chris Wellons's lowbias32 constants.
template <class Word>
LK_INLINE Word hash32(Word x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

constexpr uint32_t kGoldenRatio = 0x9E3779B9u;  // 2^32 / the golden ratio

// A slot's noise is the sum of a random phase for its group, a multiple of the golden ratio for its
// position in the group, and an offset for the step. Each lane therefore costs only an addition.
//
// From step to step, the top byte of the weights' offset follows the golden-ratio low-discrepancy
// sequence, and the other bits change at random. A weight's successive rounding errors then partly
// cancel, whereas independent errors would add up to a random walk. The state's offset is wholly
// random: a low-discrepancy sequence makes an 8-bit variance decay 7% too fast.
struct RoundingNoise {
  uint32_t key, weight_offset, state_offset;

  LK_INLINE RoundingNoise(uint32_t seed, uint32_t steps)
      : key(hash32(seed)),
        weight_offset((steps * kGoldenRatio & 0xFF000000u) | hash32(key + steps) >> 8),
        state_offset(hash32(~key + steps)) {}

  // The phase at `slot`, and at the same position in each of the `later_groups`.
  template <class Word>
  LK_INLINE Word phase_at(uint64_t slot, Word later_groups) const {
    return hash32(later_groups + (key + static_cast<uint32_t>(slot / kGroupSize))) +
           static_cast<uint32_t>(slot % kGroupSize) * kGoldenRatio;
  }

  // The noise for `stream`, `distance` slots after the slot whose phase is given.
  template <class Word>
  LK_INLINE Word at(Word phase, Word distance, int stream) const {
    const bool is_weight = stream == kWeight || stream == kAnchor;
    return phase + (distance * kGoldenRatio + (is_weight ? weight_offset : state_offset));
  }
};

}  // namespace lk
