#include "blocks.h"

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <span>
#include <utility>

#include "../cpu/backend.h"

namespace lk::per_sample {
namespace {

constexpr int64_t kCacheLine = 16;  // floats in a cache line

// These two limits keep a block's packed rows within 512 KB of cache, unless a single sample has
// more than kDepth positions.
constexpr int64_t kDepth = 512;  // positions, over all the samples of a block
constexpr int64_t kMaxRows = 20 * kRowMultiple;

// A small weight has too few blocks to occupy the threads, so its samples are split into *shares*,
// each with a separate total. The number of shares fixes the order of summation, so it must depend
// only on the shapes and never on the thread count.
constexpr int64_t kMaxShares = 32;
constexpr int64_t kShareFloats = 1 << 18;  // limits the totals of all shares together
constexpr int64_t kMinWork = 1 << 20;      // multiply-adds: less is not worth waking a thread

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t n, int64_t multiple) { return divide_up(n, multiple) * multiple; }

// Splits [0, size) into nearly equal, non-empty parts that begin at multiples of `unit`.
struct Partition {
  int64_t size, unit, parts;

  Partition(int64_t size, int64_t unit, int64_t wanted)
      : size(size), unit(unit), parts(std::min(wanted, divide_up(size, unit))) {}

  int64_t begin(int64_t k) const {
    return std::min(divide_up(size, unit) * k / parts * unit, size);
  }
  int64_t length(int64_t k) const { return begin(k + 1) - begin(k); }
  int64_t longest() const { return std::min(round_up(divide_up(size, parts), unit), size); }
};

int64_t height(const Block& block) { return block.depthwise ? 1 : block.left.channels; }

std::span<const Tap> taps(const Block& block) { return {block.taps, block.taps_end}; }

// The floats from the first element of `total` to the last that a tap reaches.
int64_t extent(const Layer& layer) {
  const Block& group = layer.group;
  const int64_t last_tap = std::ranges::max(taps(group), {}, &Tap::offset).offset;
  return (layer.groups - 1) * layer.group_stride + (height(group) - 1) * group.left.total_stride +
         (group.right.channels - 1) * group.right.total_stride + last_tap + 1;
}

int64_t multiply_adds(const Layer& layer) {
  const Block& group = layer.group;
  int64_t pairs = 0;
  for (const Tap& tap : taps(group)) pairs += (tap.end - tap.begin) * tap.length;
  return group.samples * layer.groups * height(group) * group.right.channels * pairs;
}

// A task is one share of the samples, one group, and one part each of its rows and its columns.
struct Plan {
  Partition shares, rows, columns;
  int64_t depth;  // samples in a block
  int64_t tasks, threads;
};

// Each further split of one factor packs the other factor once more. So the plan has only as many
// blocks as the threads need, and makes them nearly square.
Plan plan_for(const Layer& layer) {
  const Block& group = layer.group;
  const int64_t useful_threads = divide_up(multiply_adds(layer), kMinWork);
  const int64_t threads = std::min<int64_t>(torch::stable::get_num_threads(), useful_threads);
  const uint64_t max_shares =
      std::min({divide_up(kShareFloats, extent(layer)), kMaxShares, useful_threads});
  const Partition shares(group.samples, 1, std::bit_floor(max_shares));

  const int64_t blocks = divide_up(threads, shares.parts * layer.groups);
  const int64_t square =
      std::llround(std::sqrt(1.0 * blocks * height(group) / group.right.channels));
  int64_t row_parts = std::max(divide_up(height(group), kMaxRows), std::min(square, blocks));
  while (blocks % row_parts && row_parts % blocks) ++row_parts;  // or some threads would idle
  const Partition rows(height(group), kRowMultiple, row_parts);
  const Partition columns(group.right.channels, kColumnMultiple, divide_up(blocks, rows.parts));

  const int64_t positions = std::max(group.left.positions, group.right.positions);
  const int64_t depth = std::clamp<int64_t>(kDepth / positions, 1, shares.longest());
  const int64_t tasks = shares.parts * layer.groups * rows.parts * columns.parts;
  return {shares, rows, columns, depth, tasks, std::min(threads, tasks)};
}

Factor part_of(Factor factor, int64_t sample, int64_t group, const Partition& channels,
               int64_t part) {
  const int64_t channel = group * factor.channels + channels.begin(part);
  factor.data += sample * factor.sample_stride + channel * factor.channel_stride;
  factor.channels = channels.length(part);
  return factor;
}

// Calls `add(block)` for each block of a task, in the order of the samples. The first share adds to
// the layer's `total`, and each other share to its own part of `totals`.
void for_each_block(const Layer& layer, const Plan& plan, int64_t task, float* totals, auto add) {
  const auto digit = [&](int64_t base) { return std::exchange(task, task / base) % base; };
  const int64_t column = digit(plan.columns.parts), row = digit(plan.rows.parts);
  const int64_t group = digit(layer.groups), share = digit(plan.shares.parts);

  const Factor &left = layer.group.left, &right = layer.group.right;
  Block block = layer.group;
  if (share > 0) block.total = totals + (share - 1) * extent(layer);
  block.total += group * layer.group_stride + plan.rows.begin(row) * left.total_stride +
                 plan.columns.begin(column) * right.total_stride;
  const int64_t end = plan.shares.begin(share + 1);
  for (int64_t n = plan.shares.begin(share); n < end; n += plan.depth) {
    block.samples = std::min(plan.depth, end - n);
    block.left = block.depthwise ? part_of(left, n, group, plan.columns, column)
                                 : part_of(left, n, group, plan.rows, row);
    block.right = part_of(right, n, group, plan.columns, column);
    add(block);
  }
}

// Adds the shares' totals to the layer's. The gaps in a strided `total` may belong to other
// tensors, and are not written.
void add_shares(const Layer& layer, float* totals, int64_t count) {
  const Block& group = layer.group;
  const int64_t size = extent(layer);
  for (int64_t share = 1; share < count; ++share)
    for (int64_t at = 0; at < size; ++at) totals[at] += totals[share * size + at];
  for (int64_t g = 0; g < layer.groups; ++g) {
    for (int64_t i = 0; i < height(group); ++i) {
      for (int64_t j = 0; j < group.right.channels; ++j) {
        const int64_t at =
            g * layer.group_stride + i * group.left.total_stride + j * group.right.total_stride;
        for (const Tap& tap : taps(group)) group.total[at + tap.offset] += totals[at + tap.offset];
      }
    }
  }
}

auto chosen_kernel() {
  return cpu::with_chosen_isa([]<cpu::Isa isa> { return add_block<isa>; });
}

}  // namespace

void add_layer(const Layer& layer) {
  const Block& group = layer.group;
  const Plan plan = plan_for(layer);
  const int64_t packed_rows = group.depthwise ? kColumnMultiple : plan.rows.longest();
  const int64_t row_floats = round_up(plan.depth * group.left.positions * packed_rows, kCacheLine);
  const int64_t thread_floats = row_floats + plan.depth * group.right.positions * kColumnMultiple;
  const int64_t share_floats = (plan.shares.parts - 1) * extent(layer);

  const auto memory = torch::stable::empty(
      {plan.threads * thread_floats + share_floats}, torch::headeronly::ScalarType::Float, {},
      torch::stable::Device(torch::headeronly::DeviceType::CPU));
  float* scratch = memory.mutable_data_ptr<float>();
  float* totals = scratch + plan.threads * thread_floats;
  std::fill_n(totals, share_floats, 0.f);

  const auto kernel = chosen_kernel();
  std::atomic<int64_t> next_task = 0;
  torch::stable::parallel_for(0, plan.threads, 1, [&](int64_t thread, int64_t) {
    float* thread_scratch = scratch + thread * thread_floats;
    const auto add = [&](const Block& block) {
      kernel(block, {thread_scratch, thread_scratch + row_floats});
    };
    for (int64_t task; (task = next_task++) < plan.tasks;)
      for_each_block(layer, plan, task, totals, add);
  });
  if (plan.shares.parts > 1) add_shares(layer, totals, plan.shares.parts - 1);
}

}  // namespace lk::per_sample
