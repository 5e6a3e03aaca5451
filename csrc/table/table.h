// A row for each parameter, kept from call to call. lifelong_kernels/_C.pyi has the interface.
#pragma once

#include <map>

#include "row.h"
#include "watch.h"
#include "work.h"

namespace lk {

class Table {
 public:
  Table(std::string_view rule, const std::vector<std::map<std::string, std::string>>& keys);

  std::unique_ptr<Work> gather(const py::list& groups, const py::tuple& stores, py::handle prepare,
                               py::handle uses, py::handle grads);

  std::vector<uint32_t> ids;  // seed the rounding noise; a row past their end has its position

 private:
  // A row that takes part in a call.
  struct Member {
    uint32_t position;
    int32_t grad;  // its place among the call's gradients, or -1
    bool stale;
  };
  struct Selection {
    std::vector<Member> members;
    py::list grads, stale;
  };
  struct Home {
    Place place;
    py::object ranks;
  };

  void follow(const py::list& groups, const py::tuple& stores, py::handle uses);
  void confirm_entries();
  Selection select(py::handle given, Work& work) const;
  py::object gradient(const Row& row, py::object grad, Work& work) const;
  void set(uint32_t position, Work& work);
  void check_claims(const Selection& selection);
  TensorList writable(Selection& selection) const;

  const RuleInfo& rule_;
  std::vector<Keys> keys_;
  std::vector<Row> rows_;
  std::vector<Home> homes_;
  Watch stores_;
  Territory territory_;  // what no gradient may share
  bool claims_checked_ = false;
};

}  // namespace lk
