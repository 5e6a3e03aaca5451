// Notices when dicts gain, lose or replace an item.
#pragma once

#include <vector>

#include "python.h"

namespace lk {

// Compares addresses and holds no references. A new object can reuse a dead object's address, so a
// caller that must notice such a replacement has to keep the old object alive.
class DictWatcher {
 public:
  // Whether any key or value in `dicts` differs from the last call. With `keys`, watches the nested
  // dicts `dict[key]` instead.
  bool changed(const py::iterable& dicts, const py::tuple& keys = py::tuple()) {
    size_t count = 0;
    bool differs = false;
    const auto compare = [&](PyObject* object) {
      if (count == seen_.size()) seen_.emplace_back(), differs = true;
      differs |= std::exchange(seen_[count++], object) != object;
    };
    const auto compare_items = [&](PyObject* dict) {
      // Anything but a dict always counts as changed.
      if (!dict || !PyDict_Check(dict)) return void(differs = true);
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) compare(key), compare(value);
      compare(nullptr);
    };
    for (const py::handle dict : dicts) {
      if (keys.empty()) compare_items(dict.ptr());
      for (const py::handle key : keys) compare_items(PyDict_GetItem(dict.ptr(), key.ptr()));
    }
    differs |= count != seen_.size();
    seen_.resize(count);
    return differs;
  }

 private:
  std::vector<PyObject*> seen_;
};

}  // namespace lk
