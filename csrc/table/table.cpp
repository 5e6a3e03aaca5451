#include "table.h"

#include <pybind11/stl.h>
#include <torch/csrc/stable/ops.h>

#include <unordered_set>

namespace lk {
namespace {

// Reads one attribute of Python tensors. For a plain Parameter it calls the cached getter directly,
// which saves the attribute lookup.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(name) {}

  py::object of(PyObject* tensor) {
    if (!getter_) {
      plain_ = py::object(py::module_::import("torch.nn").attr("Parameter")).release();
      getter_ = py::object(plain_.attr(name_)).release();
    }
    if (py::type::handle_of(tensor).ptr() != plain_.ptr()) return py::handle(tensor).attr(name_);
    PyObject* value = Py_TYPE(getter_.ptr())->tp_descr_get(getter_.ptr(), tensor, plain_.ptr());
    if (!value) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(value);
  }

 private:
  const char* name_;
  py::handle plain_, getter_;
};

Attribute grad_attribute("grad"), requires_grad_attribute("requires_grad");

// Only a Parameter can be frozen. A plain tensor whose `.grad` is set by hand, such as a master
// weight, is updated even though it does not require gradients.
bool is_frozen(const Row& row) {
  return row.is_parameter && requires_grad_attribute.of(row.param).ptr() == Py_False;
}

py::object weight_of(const Row& row) {
  const auto param = py::reinterpret_borrow<py::object>(row.param);
  return row.sharded ? python_callback("local_shard")(param) : param;
}

}  // namespace

Table::Table(std::string_view rule, const std::vector<std::map<std::string, std::string>>& keys)
    : rule_(find_rule(rule)), keys_(keys.size()) {
  if (keys.size() > kMaxStores) fail("a table takes at most ", kMaxStores, " stores");
  for (size_t k = 0; k < keys.size(); ++k) {
    for (const auto& [operand, key] : keys[k]) {
      const size_t s = std::ranges::find(stream_names(), operand) - stream_names().begin();
      if (s <= kGrad || (s == kStep && operand != "step")) {
        fail("a store cannot supply '", operand, "'; use a state stream, or 'step'");
      }
      keys_[k][s] = key;
    }
  }
}

std::unique_ptr<Work> Table::collect_work(const py::list& groups, const py::tuple& stores,
                                          py::handle prepare, py::handle used_streams,
                                          py::handle grads) {
  auto work = std::make_unique<Work>(Work{.table_rule = &rule_, .stores = stores});
  sync_rows(groups, stores, used_streams);
  revalidate_entries();
  Selection selection = select_rows(grads, *work);
  if (!selection.stale.empty() && !prepare.is_none()) {
    prepare(selection.stale);
    sync_rows(groups, stores, used_streams);
    revalidate_entries();
    selection = select_rows(grads, *work);
  }

  for (const Placement& placement : placements_) {
    work->parts.push_back({SpanBuilder(placement.device, rule_.writes), placement.shard_group});
  }
  for (const ActiveRow& active : selection.active_rows) {
    if (active.stale) rebuild_row(active.position, *work);
  }
  if (rule_.writes && !overlaps_checked_) check_overlaps(selection);

  const bool writes_grads = rule_.writes >> kGrad & 1, writes_weights = rule_.writes >> kWeight & 1;
  const TensorList& handles = work->keep_alive.emplace_back(
      writes_grads ? writable_grad_handles(selection) : handles_of(selection.grads));
  if (writes_grads) work->written = selection.grads;
  for (const auto& [position, grad, stale] : selection.active_rows) {
    const Row& row = rows_[position];
    Work::Part& part = work->parts[row.placement];
    SpanBuilder& builder = part.builder;
    if (builder.spans.empty()) part.reserve(selection.active_rows.size());
    Span& span = builder.spans.emplace_back(row.span);
    span.seed = position < rounding_seeds.size() ? rounding_seeds[position] : position;
    part.positions.push_back(position), part.groups.push_back(row.group);
    part.params.push_back(row.param);
    // A parameter with only a low-rank term is here so that its gradient is made writable.
    if (writes_grads && !span.layout.has(kImportance)) span.size = 0;
    if (writes_weights) work->written.append(py::handle(row.param));
    if (grad < 0) continue;
    const TensorView view = builder.view_of(kGrad, {handles[grad], {"grads", position}});
    // A gradient that overlaps written memory is read from a copy. The overlap may also mean that
    // `occupied_` is out of date because an inactive row has moved, so the next call recomputes it.
    const bool shared = occupied_.intersects(MemoryRange::of(view, false));
    if (shared) overlaps_checked_ = false;
    builder.add_stream(span, kGrad, view, row.weight_view, shared);
  }
  return work;
}

// Makes the rows match the parameters in `groups`, and points each row at its entries in `stores`.
void Table::sync_rows(const py::list& groups, const py::tuple& stores, py::handle used_streams) {
  size_t count = 0;
  bool replaced = false;
  for (size_t g = 0; g < groups.size(); ++g) {
    const py::list params = py::object(groups[g]["params"]);
    const uint32_t used =
        used_streams.is_none() ? ~0u : used_streams.cast<py::list>()[g].cast<uint32_t>();
    for (const py::handle param : params) {
      if (count == rows_.size()) rows_.emplace_back();
      Row& row = rows_[count++];
      if (row.param != param.ptr() || row.type != Py_TYPE(param.ptr())) {
        replaced = true;
        row = {};
        row.param = param.ptr(), row.type = Py_TYPE(row.param);
        std::tie(row.is_parameter, row.sharded) =
            python_callback("is_parameter_and_is_sharded")(param).cast<std::pair<bool, bool>>();
      }
      if (row.used_streams != used) row.valid = false;
      row.group = g, row.used_streams = used;
    }
  }
  replaced |= count != rows_.size();
  rows_.resize(count);

  if (replaced) {
    overlaps_checked_ = false;
    std::unordered_set<PyObject*> seen;
    for (Row& row : rows_) row.duplicate = !seen.insert(row.param).second;
  }
  if (stores.size() != keys_.size())
    fail("this table was created for ", keys_.size(), " stores, but got ", stores.size());
  if (!store_watcher_.changed(stores) && !replaced) return;
  for (size_t k = 0; k < keys_.size(); ++k) {
    if (!py::isinstance<py::dict>(stores[k])) fail("an optimizer's state must be a dict");
    const py::dict store = stores[k];
    for (Row& row : rows_) {
      PyObject* entry = store.empty() ? nullptr : PyDict_GetItem(store.ptr(), row.param);
      if (std::exchange(row.entries[k], entry) != entry) row.valid = false;
    }
  }
}

// Invalidates the rows whose state tensors have changed. The time goes to cache misses, which a
// separate, parallel loop can overlap.
void Table::revalidate_entries() {
  constexpr int64_t kMinRows = 256;
  torch::stable::parallel_for(0, rows_.size(), kMinRows, [&](int64_t first, int64_t last) {
    for (Row& row : std::span(rows_).subspan(first, last - first)) {
      if (row.valid && !row.entries_unchanged()) row.valid = false;
    }
  });
}

// Chooses the rows that take part in this call:
// - a rule that writes weights takes unfrozen parameters that have a gradient or a penalty term;
// - a rule that writes gradients takes unfrozen parameters that have a penalty term;
// - any other rule takes every row, with `given_grads` in place of `.grad`.
Table::Selection Table::select_rows(py::handle given_grads, Work& work) const {
  const bool uses_param_grads = rule_.writes & stream_set(kWeight, kGrad);
  Selection selection;
  selection.active_rows.reserve(rows_.size());
  for (uint32_t position = 0; position < rows_.size(); ++position) {
    const Row& row = rows_[position];
    if (row.duplicate) continue;
    py::object grad = py::none();
    if (uses_param_grads) {
      bool has_term = false;
      for (size_t k = 0; k < keys_.size(); ++k) {
        has_term |= row.entries[k] && !keys_[k][kImportance].empty();
      }
      if (!has_term && !(rule_.writes >> kWeight & 1)) continue;
      grad = grad_attribute.of(row.param);
      if ((!has_term && grad.is_none()) || is_frozen(row)) continue;
      grad = local_gradient(row, std::move(grad), work);
    } else if (!given_grads.is_none()) {
      grad = given_grads.cast<py::list>()[position];
    }
    const bool stale = !row.valid || !row.weight_unchanged(weight_of(row));
    selection.active_rows.push_back(
        {position, grad.is_none() ? -1 : int(selection.grads.size()), stale});
    if (!grad.is_none()) selection.grads.append(grad);
    if (stale) selection.stale.append(py::make_tuple(py::handle(row.param), row.group));
  }
  return selection;
}

// This rank's shard of a parameter's gradient. If the rule adds to gradients, a missing one is
// created first.
py::object Table::local_gradient(const Row& row, py::object grad, Work& work) const {
  const py::handle param = row.param;
  if (!(rule_.writes >> kGrad & 1)) {
    return row.sharded && !grad.is_none() ? python_callback("matching_shard")(grad, param) : grad;
  }
  if (grad.is_none()) work.params_with_new_grad.append(param);
  return row.sharded || grad.is_none() ? python_callback("writable_grad")(param, false) : grad;
}

void Table::rebuild_row(uint32_t position, Work& work) {
  Row& row = rows_[position];
  const py::object weight = weight_of(row);
  const Device device = Device::of(handle_of(weight)[0]);
  const py::object shard_group =
      row.sharded ? python_callback("shard_group_of")(py::handle(row.param)) : py::none();
  const auto is_same_placement = [&](const Placement& placement) {
    return placement.device == device && placement.shard_group.equal(shard_group);
  };
  row.placement = std::ranges::find_if(placements_, is_same_placement) - placements_.begin();
  if (row.placement == placements_.size()) {
    placements_.push_back({device, shard_group});
    work.parts.push_back({SpanBuilder(device, rule_.writes), shard_group});
  }
  overlaps_checked_ = false;
  work.keep_alive.push_back(
      row.rebuild(work.parts[row.placement].builder, weight, keys_, position));
}

// Throws if active rows overlap in written memory, and recomputes `occupied_`. Inactive rows are
// checked too, so that they can join a later call without another check. If they overlap, they are
// only invalidated.
void Table::check_overlaps(const Selection& selection) {
  std::vector<bool> active(rows_.size());
  for (const ActiveRow& row : selection.active_rows) active[row.position] = true;
  const auto collect = [&] {
    std::vector<MemoryRange> ranges;
    for (size_t i = 0; i < rows_.size(); ++i) {
      const Row& row = rows_[i];
      if (active[i] || row.valid) ranges.insert(ranges.end(), row.ranges.begin(), row.ranges.end());
    }
    return ranges;
  };
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (!active[i] && rows_[i].valid)
      rows_[i].valid = rows_[i].weight_unchanged(weight_of(rows_[i]));
  }
  std::vector<MemoryRange> ranges = collect();
  bool overlaps = false;
  find_overlaps(ranges, [&](const MemoryRange&, const MemoryRange&) { overlaps = true; });
  if (overlaps) {
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i].valid &= active[i];
    check_no_overlaps(ranges = collect());
  }
  if (!(rule_.writes >> kGrad & 1)) std::erase_if(ranges, [](auto& c) { return !c.written; });
  occupied_ = IntervalSet(ranges);
  overlaps_checked_ = true;
}

// Handles of the gradients that the rule will add to. A gradient that cannot be written in place
// (sparse, expanded, lazily negated, or sharing memory) is first replaced by a dense copy.
TensorList Table::writable_grad_handles(Selection& selection) const {
  TensorList handles = handles_of(selection.grads);
  std::vector<bool> needs_copy(handles.size());
  std::vector<MemoryRange> ranges;
  for (size_t i = 0; i < handles.size(); ++i) {
    needs_copy[i] = !is_strided(handles[i]);
    if (needs_copy[i]) continue;
    const TensorView view(handles[i], {"grads", int64_t(i)});
    const bool resolved = view.data && TensorMeta(selection.grads[i]).data != view.data;
    needs_copy[i] =
        resolved || view.overlaps_itself() || occupied_.intersects(MemoryRange::of(view, true));
    ranges.push_back(MemoryRange::of(view, true));
  }
  find_overlaps(ranges, [&](const MemoryRange& a, const MemoryRange& b) {
    needs_copy[a.name.index] = needs_copy[b.name.index] = true;
  });
  if (std::ranges::count(needs_copy, true) == 0) return handles;
  for (const ActiveRow& active : selection.active_rows) {
    const py::handle param = rows_[active.position].param;
    if (needs_copy[active.grad])
      selection.grads[active.grad] = python_callback("writable_grad")(param, true);
  }
  return handles_of(selection.grads);
}

}  // namespace lk
