// Cuts a layer into blocks, and runs them in one parallel region of torch's thread pool.
#pragma once

#include "kernel.h"

namespace lk::per_sample {

// A grouped convolution's groups are consecutive along both factors' channels. No size may be zero.
struct Layer {
  Block group;  // describes the first group
  int64_t groups;
  int64_t group_stride;  // in `total`
};

// Adds a layer's per-sample sums to `total`. The result does not depend on the number of threads.
void add_layer(const Layer& layer);

}  // namespace lk::per_sample
