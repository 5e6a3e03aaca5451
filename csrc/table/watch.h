// Notices when dicts gain, lose or replace an item.
#pragma once

#include <vector>

#include "python.h"

namespace lk {

// It keeps addresses and no references, so whoever must tell a new object from a dead one at the
// same address keeps the old one alive.
class Watch {
 public:
  // Whether `dicts` hold other objects than at the last call. With `keys`, that is asked of the
  // dicts that they hold under those.
  bool changed(const py::iterable& dicts, const py::tuple& keys = py::tuple()) {
    size_t count = 0;
    bool differs = false;
    const auto see = [&](PyObject* object) {
      if (count == seen_.size()) seen_.emplace_back(), differs = true;
      differs |= std::exchange(seen_[count++], object) != object;
    };
    const auto see_items = [&](PyObject* dict) {
      if (!dict || !PyDict_Check(dict)) return void(differs = true);  // it cannot be vouched for
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) see(key), see(value);
      see(nullptr);
    };
    for (const py::handle dict : dicts) {
      if (keys.empty()) see_items(dict.ptr());
      for (const py::handle key : keys) see_items(PyDict_GetItem(dict.ptr(), key.ptr()));
    }
    differs |= count != seen_.size();
    seen_.resize(count);
    return differs;
  }

 private:
  std::vector<PyObject*> seen_;
};

}  // namespace lk
