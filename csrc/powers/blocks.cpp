#include "blocks.h"

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "../cpu/walker.h"

namespace lk::powers {
namespace {

// Together these keep a block's packed rows (under 512 KB) in the second cache.
constexpr int64_t kDepth = 512;  // positions, over all the samples of a block
constexpr int64_t kMaxRows = 20 * kRowMultiple;

// A small weight has too few blocks for the threads, so its samples are cut into shares, each with
// a total of its own. How many fixes the order of the sum, so only the shapes may decide it.
constexpr int64_t kMaxShares = 32;
constexpr int64_t kShareFloats = 1 << 18;  // in the totals of all shares
constexpr int64_t kMinWork = 1 << 20;      // multiply-adds: less is not worth waking a thread

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t n, int64_t multiple) { return divide_up(n, multiple) * multiple; }

// [0, size) in nearly equal parts, none empty, that begin at multiples of `unit`.
struct Cut {
  int64_t size, unit, parts;

  Cut(int64_t size, int64_t unit, int64_t wanted)
      : size(size), unit(unit), parts(std::min(wanted, divide_up(size, unit))) {}

  int64_t begin(int64_t k) const {
    return std::min(divide_up(size, unit) * k / parts * unit, size);
  }
  int64_t length(int64_t k) const { return begin(k + 1) - begin(k); }
  int64_t longest() const { return std::min(round_up(divide_up(size, parts), unit), size); }
};

auto chosen_kernel() {
#ifdef __x86_64__
  const std::string name = cpu::instruction_set();
  if (name == "avx512") return add_block<cpu::Isa::kAvx512>;
  if (name == "avx2" && __builtin_cpu_supports("fma")) return add_block<cpu::Isa::kAvx2>;
#endif
  return add_block<cpu::Isa::kBaseline>;
}

torch::stable::Tensor floats(int64_t count) {
  using torch::headeronly::DeviceType, torch::headeronly::ScalarType;
  return torch::stable::empty({count}, ScalarType::Float, {},
                              torch::stable::Device(DeviceType::CPU));
}

Operand part_of(Operand operand, int64_t sample, int64_t channel, int64_t channels) {
  operand.data += sample * operand.sample_stride + channel * operand.channel_stride;
  operand.channels = channels;
  return operand;
}

// Calls `action(offset)` for each element of `total` that some tap reaches.
void for_each_element(const Block& whole, int64_t groups, int64_t group_stride, auto action) {
  for (int64_t g = 0; g < groups; ++g)
    for (int64_t i = 0; i < whole.left.channels; ++i)
      for (int64_t j = 0; j < whole.right.channels; ++j)
        for (const Tap* tap = whole.taps; tap != whole.taps_end; ++tap)
          action(g * group_stride + i * whole.left.total_stride + j * whole.right.total_stride +
                 tap->offset);
}

}  // namespace

void add_blocks(const Block& whole, int64_t groups, int64_t group_stride) {
  const Operand &left = whole.left, &right = whole.right;
  int64_t pairs = 0, last_tap = 0;
  for (const Tap* tap = whole.taps; tap != whole.taps_end; ++tap) {
    pairs += (tap->end - tap->begin) * tap->length;
    last_tap = std::max(last_tap, tap->offset);
  }
  const int64_t extent = 1 + last_tap + (groups - 1) * group_stride +
                         (left.channels - 1) * left.total_stride +
                         (right.channels - 1) * right.total_stride;
  const int64_t work = whole.samples * groups * left.channels * right.channels * pairs;
  const int64_t useful_threads = divide_up(work, kMinWork);
  const int64_t threads = std::min<int64_t>(torch::stable::get_num_threads(), useful_threads);

  const Cut shares(whole.samples, 1,
                   std::bit_floor<uint64_t>(
                       std::min({divide_up(kShareFloats, extent), kMaxShares, useful_threads})));
  const int64_t depth =
      std::clamp<int64_t>(kDepth / std::max(left.positions, right.positions), 1, shares.longest());
  // Every cut of one operand packs the other once more, so there are no more than the threads need.
  const int64_t wanted = divide_up(threads, groups * shares.parts);
  const int64_t row_parts = divide_up(left.channels, kMaxRows);
  const bool by_rows = left.channels / row_parts >= right.channels / wanted || row_parts >= wanted;
  const Cut rows(left.channels, kRowMultiple, by_rows ? round_up(row_parts, wanted) : row_parts);
  const Cut columns(right.channels, kColumnMultiple, divide_up(wanted, rows.parts));
  const int64_t tasks = shares.parts * groups * rows.parts * columns.parts;

  // The first share adds to `total` itself.
  const auto totals_tensor = floats((shares.parts - 1) * extent);
  float* totals = totals_tensor.mutable_data_ptr<float>();
  std::fill_n(totals, (shares.parts - 1) * extent, 0.f);
  const int64_t row_floats = round_up(depth * left.positions * rows.longest(), kColumnMultiple);
  const int64_t thread_floats = row_floats + depth * right.positions * kColumnMultiple;
  const auto scratch_tensor = floats(std::min(threads, tasks) * thread_floats);
  float* scratch = scratch_tensor.mutable_data_ptr<float>();

  const auto add = chosen_kernel();
  std::atomic<int64_t> next_task = 0;
  torch::stable::parallel_for(0, std::min(threads, tasks), 1, [&](int64_t thread, int64_t) {
    float* own = scratch + thread * thread_floats;
    for (int64_t task; (task = next_task++) < tasks;) {
      const int64_t c = task % columns.parts, r = task / columns.parts % rows.parts;
      const int64_t rest = task / columns.parts / rows.parts, g = rest % groups, s = rest / groups;
      Block block = whole;
      block.total = (s ? totals + (s - 1) * extent : whole.total) + g * group_stride +
                    rows.begin(r) * left.total_stride + columns.begin(c) * right.total_stride;
      for (int64_t n = shares.begin(s); n < shares.begin(s + 1); n += depth) {
        block.samples = std::min(depth, shares.begin(s + 1) - n);
        block.left = part_of(left, n, g * left.channels + rows.begin(r), rows.length(r));
        block.right = part_of(right, n, g * right.channels + columns.begin(c), columns.length(c));
        add(block, {own, own + row_floats});
      }
    }
  });

  if (shares.parts == 1) return;
  for (int64_t s = 1; s < shares.parts - 1; ++s)
    for (int64_t at = 0; at < extent; ++at) totals[at] += totals[s * extent + at];
  for_each_element(whole, groups, group_stride, [&](int64_t at) { whole.total[at] += totals[at]; });
}

}  // namespace lk::powers
