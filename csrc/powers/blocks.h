// Cuts a layer into blocks, and runs them in one parallel region of torch's thread pool.
#pragma once

#include "kernel.h"

namespace lk::powers {

// Groups follow one another along both operands' channels. Nothing here is empty.
struct Layer {
  Block group;  // the first
  int64_t groups;
  int64_t group_stride;  // in `total`
};

// The result does not depend on the number of threads.
void add_layer(const Layer& layer);

}  // namespace lk::powers
