#include "spans.h"

#include <algorithm>
#include <numeric>

#include "catalog.h"

namespace lk {
namespace {

// Parameters require gradients, and autograd refuses to copy into them.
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

bool is_row_major(const View& view) {
  return view.count == 0 || view.has_strides(row_major(view.sizes));
}

void check_dtype(const View& view, int stream, const View& weight) {
  if (stream == kCorrection) {
    if (view.format == kInt16 && bytes_of(weight.format) == 2) return;
    refuse(view.name, " is ", view.dtype_name(), " and ", weight.name, " is ", weight.dtype_name(),
           "; a correction is int16 and goes with a bfloat16 or float16 weight");
  }
  if (view.format == kInt16 || (view.format == kCode && !(kCodable >> stream & 1))) {
    refuse(view.name, " is ", view.dtype_name(), "; use a floating-point dtype");
  }
  if ((view.format == kFloat64) != (weight.format == kFloat64) || view.parts != weight.parts) {
    refuse(view.name, " is ", view.dtype_name(), " but ", weight.name, " is ", weight.dtype_name(),
           "; float64 and complex tensors do not mix with other dtypes");
  }
}

View scalar(Handle tensor, Name name) {
  const View view(tensor, name);
  if (view.count * view.parts != 1 || view.format > kFloat64) {
    refuse(name, " must be one float32 or float64 number, not ", view.dtype_name(), " of shape ",
           view.sizes);
  }
  view.check_alignment();
  return view;
}

LiveScalar pointer_to(const View& view) {
  if (view.format == kFloat32) return {reinterpret_cast<const float*>(view.data), nullptr};
  return {nullptr, reinterpret_cast<const double*>(view.data)};
}

}  // namespace

Spans::Spans(Place place, unsigned writes) : place(place), writes_(writes) {}

Span Spans::describe(std::span<const Operand, kOperands> operands, std::vector<Claim>& claims) {
  Span span{};
  std::optional<View> lead;
  for (int s = 0; s <= kCorrection; ++s) {
    if (!operands[s].tensor) continue;
    const View view = view_of(s, operands[s]);
    if (!lead) lead = view;
    add(span, s, view, *lead);
    claims.push_back(Claim::of(view, writes_ >> s & 1));
    if (view.format != kCode) continue;
    claims.push_back(
        Claim::of(add_scales(span, s, operands[scales_of(s)], view, *lead), writes_ >> s & 1));
  }
  span.size = lead->count * lead->parts;
  if (span.layout.has(kWeight) && span.layout.has(kImportance) != span.layout.has(kAnchor)) {
    refuse(lead->name, " needs both an importance and an anchor, or neither");
  }
  if (const auto [tensor, name] = operands[kStep]; tensor) {
    const View step(tensor, name);
    if (step.format != kFloat64 || step.count * step.parts != 1) {
      refuse(name, " must be one float64 number, not ", step.dtype_name(), " of shape ",
             step.sizes);
    }
    check_place(step);
    step.check_alignment();
    span.step = reinterpret_cast<double*>(step.data);
    claims.push_back(Claim::of(step, true));
  }
  return span;
}

void Spans::add(Span& span, int stream, const View& view, const View& lead, bool apart) {
  check_place(view);
  check_dtype(view, stream, lead);
  if (!same_dims(view.sizes, lead.sizes)) {
    refuse(view.name, " has shape ", view.sizes, " but ", lead.name, " has shape ", lead.sizes);
  }
  // Elements pair by index. The lead's memory order is the one that all streams are walked in.
  const bool written = writes_ >> stream & 1;
  char* data = view.data;
  if (!lead.dense) {
    data = stage(view, row_major(lead.sizes), written);
  } else if (data && (apart || !view.has_strides(lead.strides))) {
    data = stage(view, lead.strides, written);
  }
  span.data[stream] = data;
  span.layout.add(stream, view.format);
  if (reinterpret_cast<uintptr_t>(data) % 16) span.layout.bits |= Layout::kMisaligned;
}

View Spans::add_scales(Span& span, int stream, Operand operand, const View& codes,
                       const View& lead) {
  if (!operand.tensor) refuse(codes.name, " is uint8; use a floating-point dtype");
  if (lead.parts != 1 || !is_row_major(lead)) {
    refuse(codes.name, " has 8-bit codes, so ", lead.name, " must be real and contiguous");
  }
  const View scales(operand.tensor, operand.name);
  check_place(scales);
  const int64_t rows = lead.sizes.size() > 1 ? lead.sizes[0] : 1,
                row = rows ? lead.count / rows : 0;
  const int64_t groups = rows * round_up(row, kGroup) / kGroup;
  if (scales.format != kCode || scales.count != groups || !is_row_major(scales)) {
    refuse(codes.name, " needs ", groups, " contiguous uint8 scales, not ", scales.dtype_name(),
           " of shape ", scales.sizes);
  }
  span.data[scales_of(stream)] = scales.data;
  if (row % kGroup) span.row = row, span.layout.bits |= Layout::kMisaligned;
  return scales;
}

View Spans::view_of(int stream, Operand operand) {
  if (!(writes_ >> stream & 1) && !is_strided(operand.tensor)) {
    operand.tensor = copies_.emplace_back(to_dense(operand.tensor)).get();
  }
  return View(operand.tensor, operand.name);
}

char* Spans::stage(const View& view, Dims order, bool written) {
  if (written && view.repeats()) refuse(view.name, " overlaps itself; pass a clone of it");
  const Handle staged = copies_.emplace_back(empty(view.sizes, order, view.dtype, place)).get();
  copy(staged, view.handle);
  if (written) copy_back_.emplace_back(view.handle, staged);
  return static_cast<char*>(query(aoti_torch_get_data_ptr, staged));
}

LiveScalar Spans::live(Operand operand) {
  View view = scalar(operand.tensor, operand.name);
  if (view.place != place) view.data = stage(view, view.strides, false);
  return pointer_to(view);
}

void Spans::set_lr(Span& span, Handle lr) {
  if (Place::of(lr).is_cpu()) {
    span.settings[0] = checked_size("lr", pointer_to(scalar(lr, {"lr"})).value_or(0));
  } else {
    span.lr = live({lr, {"lr"}});
  }
}

void Spans::check_place(const View& view) const {
  if (view.place != place) {
    refuse(view.name, " is on ", view.place, " but the first tensor is on ", place,
           "; one call works on one device");
  }
}

void Spans::finish() {
  for (const auto& [original, staged] : copy_back_) copy(original, staged);
}

}  // namespace lk
