#include "spans.h"

#include <algorithm>
#include <numeric>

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

void check_length(const Column& column, const Column& lead) {
  if (!column.tensors || (column.optional && column.tensors->size() == 0)) return;
  if (column.tensors->size() != lead.tensors->size()) {
    refuse(column.name, " has ", column.tensors->size(), " tensors but ", lead.name, " has ",
           lead.tensors->size());
  }
}

// Null if the entry is left out.
Handle entry(const Column& column, size_t index) {
  if (!column.tensors || column.tensors->size() == 0) return nullptr;
  const Handle tensor = (*column.tensors)[index];
  if (!is_absent(tensor)) return tensor;
  if (!column.optional) refuse(Name{column.name, int64_t(index)}, " is missing");
  return nullptr;
}

void check_dtype(const View& view, int stream, const View& weight) {
  if (stream == kCorrection) {
    if (view.format == kInt16 && bytes_of(weight.format) == 2) return;
    refuse(view.name, " is ", view.dtype_name(), " and ", weight.name, " is ", weight.dtype_name(),
           "; a correction is int16 and goes with a bfloat16 or float16 weight");
  }
  if (view.format == kInt16) refuse(view.name, " is int16; use a floating-point dtype");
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

void check_size(Name name, double value) {
  if (!(std::isfinite(value) && value >= 0)) refuse(name, " must be finite and >= 0, not ", value);
}

}  // namespace

Spans::Spans(const Request& request, unsigned writes) : writes_(writes) {
  const Column& lead = request.streams[kWeight];
  const int64_t count = lead.tensors->size();
  if (count == 0) refuse(lead.name, " is empty");
  for (const Column& column : request.streams) check_length(column, lead);
  check_length(request.steps, lead);
  place = Place::of((*lead.tensors)[0]);
  if (!place.is_cpu() && !place.is_cuda()) refuse(Name{lead.name, 0}, " is on ", place);

  check_size({"strength"}, request.strength);
  call = {request.strength, {}, {}};
  if (request.grad_scale) call.grad_scale = live(scalar(request.grad_scale->get(), {"grad_scale"}));
  if (request.found_inf) call.found_inf = live(scalar(request.found_inf->get(), {"found_inf"}));

  const Dims groups = request.group_sizes.empty() ? Dims(&count, 1) : request.group_sizes;
  if (std::ranges::any_of(groups, [&](int64_t size) { return size < 0 || size > count; }) ||
      std::accumulate(groups.begin(), groups.end(), int64_t{0}) != count) {
    refuse("group_sizes ", groups, " do not add up to the ", count, " tensors of ", lead.name);
  }
  const bool has_lrs = request.lrs && request.lrs->size() != 0;
  if (has_lrs && request.lrs->size() != groups.size()) refuse("lrs needs one entry per group");

  list.reserve(count);
  const size_t width = request.settings.size() / groups.size();
  for (size_t g = 0; g < groups.size(); ++g) {
    Span shared{};
    std::copy_n(request.settings.begin() + g * width, width, shared.settings);
    if (has_lrs && !is_absent((*request.lrs)[g])) {
      const View lr = scalar((*request.lrs)[g], {"lr"});
      if (lr.place.is_cpu()) {
        shared.settings[0] = pointer_to(lr).value_or(0);
        check_size({"lr"}, shared.settings[0]);
      } else {
        shared.lr = live(lr);
      }
    }
    for (int64_t k = 0; k < groups[g]; ++k) {
      const size_t index = list.size();
      add(request, index, list.emplace_back(shared));
      add_step(request, index, list.back());
      if (request.check_span) request.check_span(list.back(), index);
    }
  }
  check_overlaps();
}

void Spans::add(const Request& request, size_t index, Span& span) {
  const auto view_of = [&](int stream, Handle tensor) {
    if (!(writes_ >> stream & 1) && !is_strided(tensor)) {
      tensor = copies_.emplace_back(to_dense(tensor)).get();
    }
    return View(tensor, {request.streams[stream].name, int64_t(index)});
  };
  const View weight = view_of(kWeight, entry(request.streams[kWeight], index));
  // Elements pair by index. The weight's memory order is the one that all streams are walked in.
  const bool dense = weight.dense();
  const std::vector<int64_t> fallback = dense ? std::vector<int64_t>() : row_major(weight.sizes);
  const Dims order = dense ? weight.strides : Dims(fallback);

  span.size = weight.count * weight.parts;
  span.seed = index;
  if (request.stochastic) span.layout.bits |= Layout::kStochastic;
  for (int s = 0; s < kStreams; ++s) {
    const Handle tensor = s == kWeight ? weight.handle : entry(request.streams[s], index);
    if (!tensor) continue;
    const View view = s == kWeight ? weight : view_of(s, tensor);
    check_place(view);
    check_dtype(view, s, weight);
    if (!std::ranges::equal(view.sizes, weight.sizes)) {
      refuse(view.name, " has shape ", view.sizes, " but ", weight.name, " has shape ",
             weight.sizes);
    }
    if (ranges_[s].empty()) ranges_[s].reserve(list.capacity());
    span.data[s] = address(view, order, writes_ >> s & 1, ranges_[s]);
    span.layout.add(s, view.format);
    if (reinterpret_cast<uintptr_t>(span.data[s]) % 16) span.layout.bits |= Layout::kMisaligned;
  }
  if (span.layout.has(kImportance) != span.layout.has(kAnchor)) {
    refuse(weight.name, " needs both an importance and an anchor, or neither");
  }
}

void Spans::add_step(const Request& request, size_t index, Span& span) {
  const Handle tensor = entry(request.steps, index);
  if (!tensor) {
    if (request.stochastic) refuse("stochastic rounding needs ", Name{"steps", int64_t(index)});
    return;
  }
  const View step(tensor, {request.steps.name, int64_t(index)});
  if (step.format != kFloat64 || step.count * step.parts != 1) {
    refuse(step.name, " must be one float64 number, not ", step.dtype_name(), " of shape ",
           step.sizes);
  }
  check_place(step);
  step.check_alignment();
  span.step = reinterpret_cast<double*>(address(step, step.strides, true, ranges_[kStreams]));
}

// Where to walk a tensor: in place, or in a staged copy if its memory is not in `order`.
char* Spans::address(const View& view, Dims order, bool written, std::vector<Range>& ranges) {
  if (view.count == 0) return nullptr;
  const int64_t bytes = bytes_of(view.format) * view.parts;
  const bool in_place = view.has_strides(order);
  // Views with gaps may interleave without touching, so only their first element is claimed.
  const int64_t claimed = in_place || view.dense() ? view.count : 1;
  ranges.push_back({view.data, view.data + claimed * bytes, view.name, written});
  if (in_place) return view.data;

  if (written && view.repeats()) refuse(view.name, " overlaps itself; pass a clone of it");
  const Handle staged = copies_.emplace_back(empty(view.sizes, order, view.dtype, place)).get();
  copy(staged, view.handle);
  if (written) copy_back_.emplace_back(view.handle, staged);
  return static_cast<char*>(query(aoti_torch_get_data_ptr, staged));
}

LiveScalar Spans::live(const View& view) const {
  check_place(view);
  return pointer_to(view);
}

void Spans::check_place(const View& view) const {
  if (view.place != place) {
    refuse(view.name, " is on ", view.place, " but the first tensor is on ", place,
           "; one call works on one device");
  }
}

void Spans::check_overlaps() {
  if (!writes_) return;
  // Lists that lie in a flat buffer come sorted, so merging beats one big sort.
  const auto earlier = [](const Range& a, const Range& b) { return a.begin < b.begin; };
  std::vector<Range> all, merged;
  for (auto& ranges : ranges_) {
    if (ranges.empty()) continue;
    if (!std::ranges::is_sorted(ranges, earlier)) std::ranges::sort(ranges, earlier);
    merged.clear();
    merged.reserve(all.size() + ranges.size());
    std::ranges::merge(all, ranges, std::back_inserter(merged), earlier);
    all.swap(merged);
  }
  const Range *furthest = nullptr, *furthest_written = nullptr;
  for (const Range& range : all) {
    const Range* rival = range.written ? furthest : furthest_written;
    if (rival && range.begin < rival->end) {
      refuse(range.name, " shares memory with ", rival->name, ", and one of them is written");
    }
    if (!furthest || range.end > furthest->end) furthest = &range;
    if (range.written) furthest_written = &range;
  }
}

void Spans::finish() {
  for (const auto& [original, staged] : copy_back_) copy(original, staged);
}

}  // namespace lk
