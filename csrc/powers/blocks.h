// Cuts a weight into blocks, and runs them in one parallel region of torch's thread pool.
#pragma once

#include "kernel.h"

namespace lk::powers {

// `whole` is the first of `groups` groups, which follow one another along both operands' channels,
// and lie `group_stride` apart in `total`. The result does not depend on the number of threads.
void add_blocks(const Block& whole, int64_t groups, int64_t group_stride);

}  // namespace lk::powers
