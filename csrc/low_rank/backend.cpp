#include "backend.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>

namespace lk::low_rank {
namespace {

constexpr int64_t kTileSize = 8192;   // elements in a tile, unless its least rows have more
constexpr int64_t kMinShare = 16384;  // elements: less is not worth waking a thread
constexpr int64_t kBlockRows = 32;    // of a transposed weight, which are projected at a time

struct Kernels {
  decltype(&low_rank::multiply_add<cpu::Isa::kBaseline>) multiply_add;
  decltype(&low_rank::widen<cpu::Isa::kBaseline>) widen;
  decltype(&low_rank::narrow<cpu::Isa::kBaseline>) narrow;
};

Kernels chosen_kernels() {
  return cpu::with_chosen_isa(
      []<cpu::Isa isa> { return Kernels{multiply_add<isa>, widen<isa>, narrow<isa>}; });
}

// One thread's scratch memory for one purpose. It is aligned to cache lines, and never shrinks.
class Buffer {
 public:
  float* get(int64_t count) {
    if (count > capacity_) lines_.reset(new Line[round_up(capacity_ = count, 16) / 16]);
    return reinterpret_cast<float*>(lines_.get());
  }

  Packed pack(Matrix matrix) {
    const int64_t panel_stride = matrix.rows * kPanel;
    float* const data = get(matrix.rows * round_up(matrix.columns, kPanel));
    for (int64_t first = 0; first < matrix.columns; first += kPanel) {
      const int64_t width = std::min(kPanel, matrix.columns - first);
      for (int64_t i = 0; i < matrix.rows; ++i) {
        const float* from = matrix.data + i * matrix.row_stride + first * matrix.column_stride;
        float* to = data + first / kPanel * panel_stride + i * kPanel;
        for (int64_t j = 0; j < width; ++j) to[j] = from[j * matrix.column_stride];
        std::fill(to + width, to + kPanel, 0.0f);
      }
    }
    return {data, matrix.columns, panel_stride};
  }

  // `count` elements of `data` from `first` on, as float32. Only 16-bit numbers are copied.
  const float* floats(const Kernels& kernels, const void* data, Format format, int64_t first,
                      int64_t count) {
    const char* from = static_cast<const char*>(data) + first * bytes_of(format);
    if (format == kFloat32) return reinterpret_cast<const float*>(from);
    kernels.widen(get(count), from, format, count);
    return get(count);
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

struct Shape {
  int64_t count, rows, columns;

  int64_t size() const { return count * rows * columns; }

  // A tile ends where a quantization group does.
  int64_t tile_rows() const {
    const int64_t least = std::lcm(kRowMultiple, kGroupSize / std::gcd(columns, kGroupSize));
    return std::max<int64_t>(kTileSize / columns / least, 1) * least;
  }

  // Calls `body(matrix, first_row, end_row)` with the tiles that start at the elements [begin,
  // end).
  template <class Body>
  void for_each_matrix(int64_t begin, int64_t end, Body body) const {
    for (int64_t matrix = 0; matrix < count && size(); ++matrix) {
      const auto row_at = [&](int64_t element) {
        const int64_t inside = std::max<int64_t>(element - matrix * rows * columns, 0);
        return std::min(round_up(inside, tile_rows() * columns) / columns, rows);
      };
      if (row_at(begin) < row_at(end)) body(matrix, row_at(begin), row_at(end));
    }
  }
};

bool is_floating(Format format) {
  return format == kFloat32 || format == kBFloat16 || format == kFloat16;
}

TensorView checked_stack(Handle tensor, const char* name, bool may_be_narrow) {
  const TensorView view(tensor, {name});
  const bool suits = may_be_narrow ? is_floating(view.format) : view.format == kFloat32;
  if (!view.device.is_cpu() || !suits || view.components != 1 || view.sizes.size() != 3) {
    fail(name, " must be a stack of real matrices on the CPU, not ", view.dtype_name(),
         " of shape ", view.sizes, " on ", view.device);
  }
  return view;
}

bool has_strides(const TensorView& view, int64_t row_stride, int64_t column_stride) {
  const int64_t strides[] = {view.sizes[1] * view.sizes[2], row_stride, column_stride};
  return !view.count || view.has_strides(strides);
}

// `count` elements of two streams, each from its own first element on.
Prefetch prefetch_of(const Span& span, std::array<std::pair<Stream, int64_t>, 2> starts,
                     int64_t count) {
  Prefetch prefetch;
  for (int i = 0; i < 2; ++i) {
    const auto [stream, first] = starts[i];
    const int64_t size = span.layout.has(stream) ? bytes_of(span.layout.format(stream)) : 0;
    prefetch.address[i] = reinterpret_cast<uintptr_t>(span.data[stream]) + first * size;
    prefetch.bytes[i] = count * size;
  }
  return prefetch;
}

// Runs the tiles of steps on one thread.
class Stepper {
 public:
  Stepper(cpu::Kernel rule, const CallScalars& call) : rule_(rule), call_(call) {}

  void run(const Step& step, Shape shape, int64_t matrix, int64_t row, int64_t end_row) {
    const Packed right = right_.pack(step.right[matrix]);
    if (step.importance.count) directions_ = packed_.pack(step.right[matrix].transposed());
    for (int64_t rows; row < end_row; row += rows) {
      rows = std::min(shape.tile_rows(), end_row - row);
      const int64_t first = (matrix * shape.rows + row) * shape.columns;
      Matrix left = step.left[matrix].row_range(row, rows);
      if (step.importance.count)
        left = coefficients(step, first, left, step.importance[matrix].row_range(row, rows));
      update(step.span, first, left, right);
    }
  }

 private:
  Matrix coefficients(const Step& step, int64_t first, Matrix anchor, Matrix importance) {
    const int64_t rows = anchor.rows, rank = anchor.columns, columns = step.right.first.columns;
    const float* weights = weights_.floats(kernels_, step.span.data[kWeight],
                                           step.span.layout.format(kWeight), first, rows * columns);
    float* const result = coefficients_.get(rows * rank);
    kernels_.multiply_add(
        result, nullptr, {weights, rows, columns, columns, 1}, directions_,
        prefetch_of(step.span, {{{kGrad, first}, {kMomentum, first}}}, rows * columns));
    const int64_t share = rank / importance.columns;
    for (int64_t i = 0; i < rows; ++i) {
      float* const row = result + i * rank;
      const float* const anchors = anchor.data + i * anchor.row_stride;
      for (int64_t part = 0; part < importance.columns; ++part) {
        const float scale = step.factor * importance.data[i * importance.row_stride + part];
        for (int64_t j = part * share; j < (part + 1) * share; ++j)
          row[j] = (row[j] - anchors[j]) * scale;
      }
    }
    return {result, rows, rank, rank, 1};
  }

  // Runs the rule on a tile, with a float32 copy of its gradient that has `left @ right` added.
  void update(Span span, int64_t first, Matrix left, Packed right) {
    const int64_t count = left.rows * right.columns;
    const Format format = span.layout.format(kGrad);
    float* const sum = grads_.get(count);
    const float* grads = format == kAbsent
                             ? nullptr
                             : grads_.floats(kernels_, span.data[kGrad], format, first, count);
    kernels_.multiply_add(
        sum, grads, left, right,
        prefetch_of(span, {{{kVariance, first}, {kWeight, first + count}}}, count));
    // The fastest loops take a gradient in the weight's format, which is as fine as compact state.
    const bool narrows = span.layout.compact() && span.layout.format(kWeight) == kBFloat16;
    if (narrows) kernels_.narrow(sum, sum, count);
    span.layout.set(kGrad, narrows ? kBFloat16 : kFloat32);
    // The tile keeps its place in the span, and so its rounding noise.
    span.data[kGrad] =
        reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(sum) - (narrows ? 2 : 4) * first);
    rule_(span, call_, span.slot_of(first), span.slot_of(first + count));
  }

  const cpu::Kernel rule_;
  const CallScalars& call_;
  const Kernels kernels_ = chosen_kernels();
  Buffer right_, packed_, weights_, coefficients_, grads_;
  Packed directions_ = {};
};

Shape shape_of(const Step& step) {
  return {step.left.count, step.left.first.rows, step.right.first.columns};
}

}  // namespace

Stack::Stack(Handle tensor, const char* name) {
  const TensorView view = checked_stack(tensor, name, false);
  view.check_alignment();
  count = view.sizes[0], stride = view.strides[0];
  first = {reinterpret_cast<const float*>(view.data), view.sizes[1], view.sizes[2], view.strides[1],
           view.strides[2]};
}

Matrix Stack::operator[](int64_t index) const {
  Matrix matrix = first;
  matrix.data += index * stride;
  return matrix;
}

void project(Handle weight_tensor, Handle directions_tensor, Handle out_tensor) {
  const TensorView weight = checked_stack(weight_tensor, "weight", true);
  const TensorView out = checked_stack(out_tensor, "out", false);
  const Stack directions(directions_tensor, "directions");
  const Shape shape{weight.sizes[0], weight.sizes[1], weight.sizes[2]};
  const int64_t rank = directions.first.rows, out_sizes[] = {shape.count, shape.rows, rank};
  const bool transposed = !has_strides(weight, shape.columns, 1);
  if (directions.count != shape.count || directions.first.columns != shape.columns ||
      !same_dims(out.sizes, out_sizes) || !has_strides(out, rank, 1) ||
      (transposed && !has_strides(weight, 1, shape.rows))) {
    fail("cannot project a weight of shape ", weight.sizes, " and strides ", weight.strides,
         " into the shape ", out.sizes);
  }
  std::fill_n(reinterpret_cast<float*>(out.data), out.count, 0.0f);
  const Kernels kernels = chosen_kernels();
  const auto after = [&](int64_t first, int64_t count) {  // the elements that follow these
    const int64_t size = bytes_of(weight.format);
    return Prefetch{{reinterpret_cast<uintptr_t>(weight.data) + (first + count) * size},
                    {count * size}};
  };
  torch::stable::parallel_for(0, shape.size(), kMinShare, [&](int64_t begin, int64_t end) {
    Buffer packed, tile;
    shape.for_each_matrix(begin, end, [&](int64_t matrix, int64_t row, int64_t end_row) {
      const Packed right = packed.pack(directions[matrix].transposed());
      const int64_t start = matrix * shape.rows * shape.columns;
      const auto add = [&](int64_t to_row, Matrix left, Packed by, Prefetch next) {
        float* sums = reinterpret_cast<float*>(out.data) + (matrix * shape.rows + to_row) * rank;
        kernels.multiply_add(sums, sums, left, by, next);
      };
      for (; !transposed && row < end_row; row += shape.tile_rows()) {
        const int64_t rows = std::min(shape.tile_rows(), end_row - row);
        const float* values = tile.floats(kernels, weight.data, weight.format,
                                          start + row * shape.columns, rows * shape.columns);
        add(row, {values, rows, shape.columns, shape.columns, 1}, right,
            after(start + row * shape.columns, rows * shape.columns));
      }
      // A transposed weight is read in memory order, a block at a time.
      for (int64_t column = 0; transposed && column < shape.columns; column += kBlockRows) {
        const int64_t depth = std::min(kBlockRows, shape.columns - column), rows = end_row - row;
        const int64_t stride = round_up(rows, 32) + 16;  // an odd number of cache lines
        float* block = tile.get(depth * stride);
        for (int64_t k = 0; k < depth; ++k) {
          const int64_t first = start + (column + k) * shape.rows + row;
          kernels.widen(block + k * stride, weight.data + first * bytes_of(weight.format),
                        weight.format, rows);
        }
        add(row, {block, rows, depth, 1, stride}, right.from_row(column),
            rows == shape.rows ? after(start + column * rows, depth * rows) : Prefetch{});
      }
    });
  });
}

void Step::check() const {
  const Shape shape = shape_of(*this);
  const int64_t rank = left.first.columns, parts = importance.first.columns;
  const bool importance_fits =
      !importance.count || !shape.size() ||
      (importance.count == shape.count && importance.first.rows == shape.rows && parts &&
       rank % parts == 0 && (parts == 1 || importance.first.column_stride == 1) &&
       (rank == 1 || left.first.column_stride == 1));
  if (!is_floating(span.layout.format(kWeight)) || span.size != shape.size() ||
      right.count != shape.count || right.first.rows != rank || !importance_fits) {
    fail("a low-rank term does not fit its weight of ", span.size, " elements");
  }
}

void run_steps(cpu::Kernel rule, std::span<const Step> steps, const CallScalars& call) {
  if (steps.empty() || call.skipped()) return;
  std::vector<int64_t> starts = {0};
  for (const Step& step : steps) {
    if (step.span.step) *step.span.step += 1;
    starts.push_back(starts.back() + step.span.size);
  }
  torch::stable::parallel_for(0, starts.back(), kMinShare, [&](int64_t begin, int64_t end) {
    Stepper stepper(rule, call);
    for (size_t i = 0; i < steps.size(); ++i) {
      const Shape shape = shape_of(steps[i]);
      shape.for_each_matrix(begin - starts[i], end - starts[i], [&](auto... rows_of_matrix) {
        stepper.run(steps[i], shape, rows_of_matrix...);
      });
    }
  });
}

}  // namespace lk::low_rank
