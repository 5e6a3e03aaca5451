// The 32 threads of a warp, on the host. They run one after another, unless the first one shuffles:
// then each runs as a coroutine, and they take turns from one shuffle to the next.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};
inline dim3 gridDim, blockDim, blockIdx, threadIdx;

class Warp {
 public:
  static constexpr unsigned kLanes = 32;

  static void run(unsigned first_thread, const std::function<void()>& kernel) {
    first_ = first_thread, kernel_ = &kernel, interleaved_ = false;
    std::fill_n(shuffles_, kLanes, 0);
    for (unsigned lane = 0; lane < kLanes && !interleaved_; ++lane) {
      threadIdx.x = first_ + lane;
      kernel();
    }
    if (interleaved_) yield_to_next();
    if (std::count(shuffles_, shuffles_ + kLanes, shuffles_[0]) != kLanes) diverged();
  }

  static unsigned shuffle(unsigned value, unsigned bits) {
    const unsigned lane = threadIdx.x - first_, round = shuffles_[lane]++;
    if (!interleaved_) start_coroutines(lane);
    values_[round % 2][lane] = value;  // a lane is at most one shuffle ahead of another
    yield_to_next();
    if (shuffles_[lane ^ bits] <= round) diverged();
    return values_[round % 2][lane ^ bits];
  }

 private:
  static void start_coroutines(unsigned caller) {
    if (caller != 0) diverged();
    interleaved_ = true;
    for (unsigned lane = 1; lane < kLanes; ++lane) {
      getcontext(&contexts_[lane]);
      contexts_[lane].uc_stack = {stacks_[lane], 0, sizeof stacks_[lane]};
      makecontext(&contexts_[lane], [] { (*kernel_)(), yield_to_next(), diverged(); }, 0);
    }
  }

  static void yield_to_next() {
    const unsigned lane = threadIdx.x - first_, next = (lane + 1) % kLanes;
    threadIdx.x = first_ + next;
    swapcontext(&contexts_[lane], &contexts_[next]);
  }

  [[noreturn]] static void diverged() {
    std::fputs("a shuffle lacked some threads of its warp\n", stderr);
    std::abort();
  }

  static inline const std::function<void()>* kernel_;
  static inline bool interleaved_;
  static inline unsigned first_, shuffles_[kLanes], values_[2][kLanes];
  static inline ucontext_t contexts_[kLanes];
  alignas(4096) static inline char stacks_[kLanes][1 << 16];
};
