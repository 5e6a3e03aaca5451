// The torch op `add_powers_`, the CPU kernel behind per-sample importance. This file checks the
// arguments, and translates a convolution's geometry into taps and runs (see kernel.h).
//
//   total += weight * sum_n |the weight gradient of a convolution, for sample n| ** power
//
// `left` is [samples, channels, *positions] at the convolution's output, and `right` at its input.
// `total` is [left's channels, right's channels / groups, *taps]. Any strides are accepted.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "blocks.h"

namespace lk::per_sample {
namespace {

using torch::stable::Tensor;
using Ints = std::vector<int64_t>;

// Along one dimension, position p of `left` meets p * stride + tap * dilation - padding of `right`.
struct Axis {
  int64_t left_size, right_size, taps, total_stride, stride, padding, dilation;
};

// A tap that owns its runs.
struct OwnedTap {
  std::vector<Run> runs;
  int64_t length, offset;
};

// Leaves out the taps that see nothing but padding.
std::vector<OwnedTap> find_taps(const std::vector<Axis>& axes) {
  std::vector<OwnedTap> found{{.runs = {{0, 0}}, .length = 1, .offset = 0}};
  for (const Axis& axis : axes) {
    const bool innermost = &axis == &axes.back();
    for (const OwnedTap& outer : std::exchange(found, {})) {
      for (int64_t tap = 0; tap < axis.taps; ++tap) {
        const auto first_reaching = [&](int64_t position) {
          const int64_t gap = position + axis.padding - tap * axis.dilation;
          return std::clamp<int64_t>((gap + axis.stride - 1) / axis.stride, 0, axis.left_size);
        };
        const int64_t begin = first_reaching(0), end = first_reaching(axis.right_size);
        if (begin == end) continue;
        OwnedTap pairs{.length = end - begin, .offset = outer.offset + tap * axis.total_stride};
        for (const Run& run : outer.runs) {
          for (int64_t p = begin; p < (innermost ? begin + 1 : end); ++p) {
            const int64_t right_position = p * axis.stride + tap * axis.dilation - axis.padding;
            pairs.runs.push_back(
                {run.left * axis.left_size + p, run.right * axis.right_size + right_position});
          }
        }
        found.push_back(std::move(pairs));
      }
    }
  }
  return found;
}

Ints position_offsets(const Tensor& tensor) {
  Ints offsets{0};
  for (int64_t d = 2; d < tensor.dim(); ++d) {
    const int64_t size = tensor.size(d), stride = tensor.stride(d);
    for (int64_t outer : std::exchange(offsets, {}))
      for (int64_t p = 0; p < size; ++p) offsets.push_back(outer + p * stride);
  }
  return offsets;
}

bool is_contiguous(const Ints& offsets) {
  const auto apart = [](int64_t a, int64_t b) { return b != a + 1; };
  return std::ranges::adjacent_find(offsets, apart) == offsets.end();
}

Factor make_factor(const Tensor& tensor, const Ints& offsets, int64_t groups, int64_t step,
                   int64_t total_stride) {
  return {.data = tensor.const_data_ptr<float>(),
          .channels = tensor.size(1) / groups,
          .positions = std::ssize(offsets),
          .sample_stride = tensor.stride(0),
          .channel_stride = tensor.stride(1),
          .offsets = offsets.data(),
          .contiguous = is_contiguous(offsets),
          .step = step,
          .total_stride = total_stride};
}

// Whether `a` makes a better right factor than `b`. SIMD lanes run along the right factor's
// channels, which should fill whole registers and lie close together in `total`.
bool vectorizes_better(const Factor& a, const Factor& b) {
  const auto efficiency = [](const Factor& candidate, const Factor& other) {
    const int64_t lanes =
        (candidate.channels + kColumnMultiple - 1) / kColumnMultiple * kColumnMultiple;
    return (candidate.total_stride < other.total_stride ? 1.5 : 1.0) * candidate.channels / lanes;
  };
  return efficiency(a, b) > efficiency(b, a);
}

struct Memory {
  const float *begin, *end;

  bool overlaps(const Memory& other) const { return begin < other.end && other.begin < end; }
};

Memory checked_memory(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == torch::headeronly::ScalarType::Float,
                  name, " must be float32 and on the CPU");
  if (tensor.numel() == 0) return {};
  int64_t extent = 1, bytes;
  for (int64_t d = 0; d < tensor.dim(); ++d) extent += (tensor.size(d) - 1) * tensor.stride(d);
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  STD_TORCH_CHECK(tensor.storage_offset() + extent <= bytes / int64_t{sizeof(float)}, name,
                  " reaches beyond its storage, which was freed or shrunk");
  const float* data = tensor.const_data_ptr<float>();
  return {data, data + extent};
}

bool may_overlap_itself(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) dims.emplace_back(tensor.stride(d), tensor.size(d));
  std::ranges::sort(dims);
  int64_t extent = 1;
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride < extent) return true;
    extent += (size - 1) * stride;
  }
  return false;
}

void check_setting(const Ints& values, const char* name, int64_t count, int64_t minimum) {
  const auto fits = [&](int64_t value) { return minimum <= value && value <= INT32_MAX; };
  STD_TORCH_CHECK(std::ssize(values) == count && std::ranges::all_of(values, fits), name, " needs ",
                  count, " numbers, each from ", minimum, " to ", INT32_MAX);
}

void add_powers(const Tensor& total, const Tensor& left, const Tensor& right, const Ints& stride,
                const Ints& padding, const Ints& dilation, int64_t groups, int64_t power,
                double weight) {
  const int64_t dims = total.dim();
  STD_TORCH_CHECK(dims >= 3 && left.dim() == dims && right.dim() == dims,
                  "total, left and right need the same number of dimensions, at least 3");
  STD_TORCH_CHECK(left.size(0) == right.size(0), "left has ", left.size(0),
                  " samples, and right has ", right.size(0));
  STD_TORCH_CHECK(groups >= 1 && left.size(1) % groups == 0 && right.size(1) % groups == 0,
                  "groups must divide the channels of left and right, and ", groups, " does not");
  STD_TORCH_CHECK(total.size(0) == left.size(1) && total.size(1) == right.size(1) / groups,
                  "the shape of total must begin with ", left.size(1), ", ",
                  right.size(1) / groups);
  STD_TORCH_CHECK(power == 1 || power == 2, "power must be 1 or 2, not ", power);
  check_setting(stride, "stride", dims - 2, 1);
  check_setting(padding, "padding", dims - 2, 0);
  check_setting(dilation, "dilation", dims - 2, 1);
  const Memory written = checked_memory(total, "total");
  STD_TORCH_CHECK(!written.overlaps(checked_memory(left, "left")) &&
                      !written.overlaps(checked_memory(right, "right")),
                  "total must not share memory with left or right");
  if (total.numel() == 0 || left.numel() == 0 || right.numel() == 0) return;
  STD_TORCH_CHECK(!may_overlap_itself(total), "the elements of total must not share memory");

  std::vector<Axis> axes;
  for (int64_t d = 2; d < dims; ++d) {
    axes.push_back({left.size(d), right.size(d), total.size(d), total.stride(d), stride[d - 2],
                    padding[d - 2], dilation[d - 2]});
  }
  std::vector<OwnedTap> pairs = find_taps(axes);
  if (pairs.empty()) return;
  std::vector<Tap> taps;
  for (const auto& [runs, length, offset] : pairs)
    taps.push_back({runs.data(), runs.data() + runs.size(), length, offset});

  const Ints left_offsets = position_offsets(left), right_offsets = position_offsets(right);
  // With one channel per group, a tile would use a single SIMD lane, so vectorize over the groups.
  const bool depthwise = left.size(1) == groups && right.size(1) == groups;
  if (depthwise) groups = 1;
  Block group{.total = total.mutable_data_ptr<float>(),
              .left = make_factor(left, left_offsets, groups, 1, total.stride(0)),
              .right = make_factor(right, right_offsets, groups, stride.back(),
                                   total.stride(depthwise ? 0 : 1)),
              .samples = left.size(0),
              .taps = taps.data(),
              .taps_end = taps.data() + taps.size(),
              .depthwise = depthwise,
              .squares = power == 2,
              .multiplier = static_cast<float>(weight)};
  const int64_t group_stride = group.left.channels * group.left.total_stride;
  if (vectorizes_better(group.left, group.right)) {
    std::swap(group.left, group.right);
    for (OwnedTap& tap : pairs)
      for (Run& run : tap.runs) std::swap(run.left, run.right);
  }
  add_layer({group, groups, group_stride});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lifelong_kernels, m) {
  m.def(
      "add_powers_(Tensor(a!) total, Tensor left, Tensor right, int[] stride, int[] padding, "
      "int[] dilation, int groups, int power, float weight) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(lifelong_kernels, CPU, m) {
  m.impl("add_powers_", TORCH_BOX(add_powers));
}

}  // namespace lk::per_sample
