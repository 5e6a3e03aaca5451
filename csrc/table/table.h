// The *table* caches one checked span for each parameter, in a *row*, so that a step need not check
// every tensor in full again. lifelong_kernels/_C.pyi documents the Python interface.
#pragma once

#include <map>

#include "dict_watcher.h"
#include "row.h"
#include "work.h"

namespace lk {

class Table {
 public:
  Table(std::string_view rule, const std::vector<std::map<std::string, std::string>>& keys);

  std::unique_ptr<Work> collect_work(const py::list& groups, const py::tuple& stores,
                                     py::handle prepare, py::handle used_streams, py::handle grads);

  std::vector<uint32_t> rounding_seeds;  // by row; a row past the end uses its position

 private:
  // A row that takes part in a call.
  struct ActiveRow {
    uint32_t position;
    int32_t grad;  // index into Selection::grads, or -1 for no gradient
    bool stale;    // the row must be rebuilt
  };
  struct Selection {
    std::vector<ActiveRow> active_rows;
    py::list grads, stale;  // `stale` holds (parameter, group index) pairs
  };
  // Rows with the same placement run in one kernel call, and their sums share one all-reduce.
  struct Placement {
    Device device;
    py::object shard_group;
  };

  void sync_rows(const py::list& groups, const py::tuple& stores, py::handle used_streams);
  void revalidate_entries();
  Selection select_rows(py::handle given_grads, Work& work) const;
  py::object local_gradient(const Row& row, py::object grad, Work& work) const;
  void rebuild_row(uint32_t position, Work& work);
  void check_overlaps(const Selection& selection);
  TensorList writable_grad_handles(Selection& selection) const;

  const RuleInfo& rule_;
  std::vector<Keys> keys_;
  std::vector<Row> rows_;
  std::vector<Placement> placements_;
  DictWatcher store_watcher_;
  IntervalSet occupied_;  // memory that a gradient must not overlap
  bool overlaps_checked_ = false;
};

}  // namespace lk
