#include "table.h"

#include <pybind11/stl.h>
#include <torch/csrc/stable/ops.h>

#include <unordered_set>

namespace lk {
namespace {

// An attribute of tensors. A plain Parameter's getter is called without being looked up.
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

// Plain tensors that are given a gradient by hand, such as master weights, are not frozen.
bool is_frozen(const Row& row) {
  return row.is_parameter && requires_grad_attribute.of(row.param).ptr() == Py_False;
}

py::object weight_of(const Row& row) {
  const auto param = py::reinterpret_borrow<py::object>(row.param);
  return row.sharded ? host("local")(param) : param;
}

}  // namespace

Table::Table(std::string_view rule, const std::vector<std::map<std::string, std::string>>& keys)
    : rule_(rule_named(rule)), keys_(keys.size()) {
  if (keys.size() > kMaxStores) refuse("a table takes at most ", kMaxStores, " stores");
  for (size_t k = 0; k < keys.size(); ++k) {
    for (const auto& [operand, key] : keys[k]) {
      const size_t s = std::ranges::find(stream_names(), operand) - stream_names().begin();
      if (s <= kGrad || (s == kStep && operand != "step")) refuse("no store holds ", operand);
      keys_[k][s] = key;
    }
  }
}

std::unique_ptr<Work> Table::gather(const py::list& groups, const py::tuple& stores,
                                    py::handle prepare, py::handle uses, py::handle grads) {
  auto work = std::make_unique<Work>(Work{.own = &rule_, .stores = stores});
  follow(groups, stores, uses);
  confirm_entries();
  Selection selection = select(grads, *work);
  if (!selection.stale.empty() && !prepare.is_none()) {
    prepare(selection.stale);
    follow(groups, stores, uses);
    confirm_entries();
    selection = select(grads, *work);
  }

  for (const Home& home : homes_) {
    work->parts.push_back({Spans(home.place, rule_.writes), home.ranks});
  }
  for (const Member& member : selection.members) {
    if (member.stale) set(member.position, *work);
  }
  if (rule_.writes && !claims_checked_) check_claims(selection);

  const bool writes_grads = rule_.writes >> kGrad & 1, writes_weights = rule_.writes >> kWeight & 1;
  const TensorList& handles =
      work->borrowed.emplace_back(writes_grads ? writable(selection) : borrow(selection.grads));
  if (writes_grads) work->written = selection.grads;
  for (const auto& [position, grad, stale] : selection.members) {
    const Row& row = rows_[position];
    Work::Part& part = work->parts[row.home];
    Spans& spans = part.spans;
    if (spans.list.empty()) part.reserve(selection.members.size());
    Span& span = spans.list.emplace_back(row.span);
    span.seed = position < ids.size() ? ids[position] : position;
    part.positions.push_back(position), part.groups.push_back(row.group);
    if (writes_weights) work->written.append(py::handle(row.param));
    if (grad < 0) continue;
    const View view = spans.view_of(kGrad, {handles[grad], {"grads", position}});
    // The territory may also be out of date, where a row that takes no part has moved.
    const bool shared = territory_.touches(Claim::of(view, false));
    if (shared) claims_checked_ = false;
    spans.add(span, kGrad, view, row.lead, shared);
  }
  return work;
}

// Gives each position of `groups` its row, and each row its entries.
void Table::follow(const py::list& groups, const py::tuple& stores, py::handle uses) {
  size_t count = 0;
  bool replaced = false;
  for (size_t g = 0; g < groups.size(); ++g) {
    const py::list params = py::object(groups[g]["params"]);
    const uint32_t used = uses.is_none() ? ~0u : uses.cast<py::list>()[g].cast<uint32_t>();
    for (const py::handle param : params) {
      if (count == rows_.size()) rows_.emplace_back();
      Row& row = rows_[count++];
      if (row.param != param.ptr() || row.type != Py_TYPE(param.ptr())) {
        replaced = true;
        row = {};
        row.param = param.ptr(), row.type = Py_TYPE(row.param);
        std::tie(row.is_parameter, row.sharded) =
            host("classify")(param).cast<std::pair<bool, bool>>();
      }
      if (row.uses != used) row.ready = false;
      row.group = g, row.uses = used;
    }
  }
  replaced |= count != rows_.size();
  rows_.resize(count);

  if (replaced) {
    claims_checked_ = false;
    std::unordered_set<PyObject*> seen;
    for (Row& row : rows_) row.repeated = !seen.insert(row.param).second;
  }
  if (stores.size() != keys_.size()) refuse("this table takes ", keys_.size(), " stores");
  if (!stores_.changed(stores) && !replaced) return;
  for (size_t k = 0; k < keys_.size(); ++k) {
    if (!py::isinstance<py::dict>(stores[k])) refuse("an optimizer's state must be a dict");
    const py::dict store = stores[k];
    for (Row& row : rows_) {
      PyObject* entry = store.empty() ? nullptr : PyDict_GetItem(store.ptr(), row.param);
      if (std::exchange(row.entries[k], entry) != entry) row.ready = false;
    }
  }
}

// This is mostly waiting for memory, which a loop of its own and more threads can overlap.
void Table::confirm_entries() {
  constexpr int64_t kMinRows = 256;
  torch::stable::parallel_for(0, rows_.size(), kMinRows, [&](int64_t first, int64_t last) {
    for (Row& row : std::span(rows_).subspan(first, last - first)) {
      if (row.ready && !row.entries_hold()) row.ready = false;
    }
  });
}

// A rule that writes weights takes the rows that have a gradient or a term, and one that writes
// gradients those that have a term. Neither takes a frozen one. Other rules take every row, with
// the gradients that are given.
Table::Selection Table::select(py::handle given, Work& work) const {
  const bool trains = rule_.writes & stream_set(kWeight, kGrad);
  Selection selection;
  selection.members.reserve(rows_.size());
  for (uint32_t position = 0; position < rows_.size(); ++position) {
    const Row& row = rows_[position];
    if (row.repeated) continue;
    py::object grad = py::none();
    if (trains) {
      bool has_term = false;
      for (size_t k = 0; k < keys_.size(); ++k) {
        has_term |= row.entries[k] && !keys_[k][kImportance].empty();
      }
      if (!has_term && !(rule_.writes >> kWeight & 1)) continue;
      grad = grad_attribute.of(row.param);
      if ((!has_term && grad.is_none()) || is_frozen(row)) continue;
      grad = gradient(row, std::move(grad), work);
    } else if (!given.is_none()) {
      grad = given.cast<py::list>()[position];
    }
    const bool stale = !row.ready || !row.weight_holds(weight_of(row));
    selection.members.push_back(
        {position, grad.is_none() ? -1 : int(selection.grads.size()), stale});
    if (!grad.is_none()) selection.grads.append(grad);
    if (stale) selection.stale.append(py::make_tuple(py::handle(row.param), row.group));
  }
  return selection;
}

// This rank's part of a parameter's gradient, which is first made if the rule adds to it.
py::object Table::gradient(const Row& row, py::object grad, Work& work) const {
  const py::handle param = row.param;
  if (!(rule_.writes >> kGrad & 1)) {
    return row.sharded && !grad.is_none() ? host("part_for")(grad, param) : grad;
  }
  if (grad.is_none()) work.gradless.append(param);
  return row.sharded || grad.is_none() ? host("own_grad")(param, false) : grad;
}

void Table::set(uint32_t position, Work& work) {
  Row& row = rows_[position];
  const py::object weight = weight_of(row);
  const Place place = Place::of(borrow_one(weight)[0]);
  const py::object ranks = row.sharded ? host("ranks")(py::handle(row.param)) : py::none();
  const auto is_home = [&](const Home& home) {
    return home.place == place && home.ranks.equal(ranks);
  };
  row.home = std::ranges::find_if(homes_, is_home) - homes_.begin();
  if (row.home == homes_.size()) {
    homes_.push_back({place, ranks});
    work.parts.push_back({Spans(place, rule_.writes), ranks});
  }
  claims_checked_ = false;
  work.borrowed.push_back(row.set(work.parts[row.home].spans, weight, keys_, position));
}

// Rows that take no part are checked too, so that they can join a later call as they are.
void Table::check_claims(const Selection& selection) {
  std::vector<bool> member(rows_.size());
  for (const Member& each : selection.members) member[each.position] = true;
  const auto collect = [&] {
    std::vector<Claim> claims;
    for (size_t i = 0; i < rows_.size(); ++i) {
      const Row& row = rows_[i];
      if (member[i] || row.ready) claims.insert(claims.end(), row.claims.begin(), row.claims.end());
    }
    return claims;
  };
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (!member[i] && rows_[i].ready) rows_[i].ready = rows_[i].weight_holds(weight_of(rows_[i]));
  }
  std::vector<Claim> claims = collect();
  bool clashes = false;
  find_clashes(claims, [&](const Claim&, const Claim&) { clashes = true; });
  if (clashes) {
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i].ready &= member[i];
    refuse_clashes(claims = collect());
  }
  if (!(rule_.writes >> kGrad & 1)) std::erase_if(claims, [](auto& c) { return !c.written; });
  territory_ = Territory(claims);
  claims_checked_ = true;
}

// Borrows gradients that will be added to. One that cannot take that in place is replaced.
TensorList Table::writable(Selection& selection) const {
  TensorList handles = borrow(selection.grads);
  std::vector<bool> unfit(handles.size());
  std::vector<Claim> claims;
  for (size_t i = 0; i < handles.size(); ++i) {
    unfit[i] = !is_strided(handles[i]);
    if (unfit[i]) continue;
    const View view(handles[i], {"grads", int64_t(i)});
    const bool resolved = view.data && Glance(selection.grads[i]).data != view.data;
    unfit[i] = resolved || view.repeats() || territory_.touches(Claim::of(view, true));
    claims.push_back(Claim::of(view, true));
  }
  find_clashes(claims, [&](const Claim& a, const Claim& b) {
    unfit[a.name.index] = unfit[b.name.index] = true;
  });
  if (std::ranges::count(unfit, true) == 0) return handles;
  for (const Member& member : selection.members) {
    const py::handle param = rows_[member.position].param;
    if (unfit[member.grad]) selection.grads[member.grad] = host("own_grad")(param, true);
  }
  return borrow(selection.grads);
}

}  // namespace lk
