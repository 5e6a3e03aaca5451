#include "span_builder.h"

#include <algorithm>
#include <numeric>

#include "rule_info.h"

namespace lk {
namespace {

// Copies with autograd off, because autograd refuses in-place writes to a parameter.
void copy(Handle to, Handle from) {
  const bool recording = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError status = aoti_torch_copy_(to, from, /*non_blocking=*/0);
  aoti_torch_grad_mode_set_enabled(recording);
  TORCH_ERROR_CODE_CHECK(status);
}

Tensor to_dense(Handle sparse) {
  StableIValue stack[] = {
      reinterpret_cast<StableIValue>(query(aoti_torch_new_tensor_handle, sparse)),
      /*dtype=*/0, /*masked_grad=*/0};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::to_dense", "", stack, TORCH_ABI_VERSION));
  return Tensor(reinterpret_cast<Handle>(stack[0]));
}

std::vector<int64_t> row_major(Dims sizes) {
  std::vector<int64_t> strides(sizes.size());
  std::exclusive_scan(sizes.rbegin(), sizes.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies());
  return strides;
}

bool is_row_major(const TensorView& view) {
  return view.count == 0 || view.has_strides(row_major(view.sizes));
}

void check_dtype(const TensorView& view, int stream, const TensorView& weight) {
  if (stream == kCorrection) {
    if (view.format == kInt16 && bytes_of(weight.format) == 2) return;
    fail(view.name, " is ", view.dtype_name(), " and ", weight.name, " is ", weight.dtype_name(),
         "; a correction is int16 and goes with a bfloat16 or float16 weight");
  }
  if (view.format == kInt16 || (view.format == kQuantized8 && !(kQuantizable >> stream & 1))) {
    fail(view.name, " is ", view.dtype_name(), "; use a floating-point dtype");
  }
  if ((view.format == kFloat64) != (weight.format == kFloat64) ||
      view.components != weight.components) {
    fail(view.name, " is ", view.dtype_name(), " but ", weight.name, " is ", weight.dtype_name(),
         "; float64 and complex tensors do not mix with other dtypes");
  }
}

TensorView checked_scalar(Handle tensor, ArgumentName name) {
  const TensorView view(tensor, name);
  if (view.count * view.components != 1 || view.format > kFloat64) {
    fail(name, " must be one float32 or float64 number, not ", view.dtype_name(), " of shape ",
         view.sizes);
  }
  view.check_alignment();
  return view;
}

DeviceScalar pointer_to(const TensorView& view) {
  if (view.format == kFloat32) return {reinterpret_cast<const float*>(view.data), nullptr};
  return {nullptr, reinterpret_cast<const double*>(view.data)};
}

}  // namespace

SpanBuilder::SpanBuilder(Device device, unsigned writes) : device(device), writes_(writes) {}

Span SpanBuilder::build(std::span<const Operand, kNumOperands> operands,
                        std::vector<MemoryRange>& ranges) {
  Span span{};
  std::optional<TensorView> reference;
  for (int s = 0; s <= kCorrection; ++s) {
    if (!operands[s].tensor) continue;
    const TensorView view = view_of(s, operands[s]);
    if (!reference) reference = view;
    add_stream(span, s, view, *reference);
    ranges.push_back(MemoryRange::of(view, writes_ >> s & 1));
    if (view.format != kQuantized8) continue;
    ranges.push_back(MemoryRange::of(
        add_scales(span, s, operands[scale_stream(s)], view, *reference), writes_ >> s & 1));
  }
  span.size = reference->count * reference->components;
  if (span.layout.has(kWeight) && span.layout.has(kImportance) != span.layout.has(kAnchor)) {
    fail(reference->name, " needs both an importance and an anchor, or neither");
  }
  if (const auto [tensor, name] = operands[kStep]; tensor) {
    const TensorView step(tensor, name);
    if (step.format != kFloat64 || step.count * step.components != 1) {
      fail(name, " must be one float64 number, not ", step.dtype_name(), " of shape ", step.sizes);
    }
    check_device(step);
    step.check_alignment();
    span.step = reinterpret_cast<double*>(step.data);
    ranges.push_back(MemoryRange::of(step, true));
  }
  return span;
}

void SpanBuilder::add_stream(Span& span, int stream, const TensorView& view,
                             const TensorView& reference, bool force_copy) {
  check_device(view);
  check_dtype(view, stream, reference);
  if (!same_dims(view.sizes, reference.sizes)) {
    fail(view.name, " has shape ", view.sizes, " but ", reference.name, " has shape ",
         reference.sizes);
  }
  // Elements pair by index, so a tensor whose memory order differs from the reference's is staged.
  const bool written = writes_ >> stream & 1;
  char* data = view.data;
  if (!reference.dense) {
    data = stage(view, row_major(reference.sizes), written);
  } else if (data && (force_copy || !view.has_strides(reference.strides))) {
    data = stage(view, reference.strides, written);
  }
  span.data[stream] = data;
  span.layout.set(stream, view.format);
  if (reinterpret_cast<uintptr_t>(data) % 16) span.layout.bits |= Layout::kMisaligned;
}

TensorView SpanBuilder::add_scales(Span& span, int stream, Operand operand, const TensorView& codes,
                                   const TensorView& reference) {
  if (!operand.tensor) fail(codes.name, " is uint8; use a floating-point dtype");
  if (reference.components != 1 || !is_row_major(reference)) {
    fail(codes.name, " is quantized to 8 bits, so ", reference.name,
         " must be real and contiguous");
  }
  const TensorView scales(operand.tensor, operand.name);
  check_device(scales);
  const int64_t rows = reference.sizes.size() > 1 ? reference.sizes[0] : 1,
                row_length = rows ? reference.count / rows : 0;
  const int64_t groups = rows * round_up(row_length, kGroupSize) / kGroupSize;
  if (scales.format != kQuantized8 || scales.count != groups || !is_row_major(scales)) {
    fail(codes.name, " needs ", groups, " contiguous uint8 scales, not ", scales.dtype_name(),
         " of shape ", scales.sizes);
  }
  span.data[scale_stream(stream)] = scales.data;
  if (row_length % kGroupSize)
    span.row_length = row_length, span.layout.bits |= Layout::kMisaligned;
  return scales;
}

TensorView SpanBuilder::view_of(int stream, Operand operand) {
  if (!(writes_ >> stream & 1) && !is_strided(operand.tensor)) {
    operand.tensor = copies_.emplace_back(to_dense(operand.tensor)).get();
  }
  return TensorView(operand.tensor, operand.name);
}

char* SpanBuilder::stage(const TensorView& view, Dims order, bool written) {
  if (written && view.overlaps_itself()) fail(view.name, " overlaps itself; pass a clone of it");
  const Handle staged = copies_.emplace_back(empty(view.sizes, order, view.dtype, device)).get();
  copy(staged, view.handle);
  if (written) copy_back_.emplace_back(view.handle, staged);
  return static_cast<char*>(query(aoti_torch_get_data_ptr, staged));
}

DeviceScalar SpanBuilder::device_scalar(Operand operand) {
  TensorView view = checked_scalar(operand.tensor, operand.name);
  if (view.device != device) view.data = stage(view, view.strides, false);
  return pointer_to(view);
}

void SpanBuilder::set_lr(Span& span, Handle lr) {
  if (Device::of(lr).is_cpu()) {
    span.settings[0] =
        checked_non_negative("lr", pointer_to(checked_scalar(lr, {"lr"})).value_or(0));
  } else {
    span.lr = device_scalar({lr, {"lr"}});
  }
}

void SpanBuilder::check_device(const TensorView& view) const {
  if (view.device != device) {
    fail(view.name, " is on ", view.device, " but the first tensor is on ", device,
         "; pass tensors on one device to each call");
  }
}

void SpanBuilder::copy_back() {
  for (const auto& [original, staged] : copy_back_) copy(original, staged);
}

}  // namespace lk
