// Checks an op's tensors and lists them as spans. Every refusal comes before the first write.
#pragma once

#include <optional>
#include <vector>

#include "view.h"

namespace lk {

// A list argument. An optional one may be empty, or have absent entries.
struct Column {
  const char* name = nullptr;
  const TensorList* tensors = nullptr;
  bool optional = false;
};

struct Request {
  Column streams[kStreams] = {};
  Column steps = {};
  const TensorList* lrs = nullptr;   // none, or one entry per group
  std::span<const double> settings;  // one row per group
  Dims group_sizes;                  // none: all tensors are one group
  double strength = 0;
  std::optional<Tensor> grad_scale, found_inf;
  bool stochastic = false;
  void (*check_span)(const Span&, int64_t index) = nullptr;  // for what the settings require
};

class Spans {
 public:
  // `writes` is the set of streams that the rule changes.
  Spans(const Request& request, unsigned writes);

  // Copies the results of staged tensors back. Call it after the walk.
  void finish();

  Place place;
  Call call;
  std::vector<Span> list;

 private:
  struct Range {
    const char *begin, *end;
    Name name;
    bool written;
  };

  void add(const Request& request, size_t index, Span& span);
  void add_step(const Request& request, size_t index, Span& span);
  char* address(const View& view, Dims order, bool written, std::vector<Range>& ranges);
  LiveScalar live(const View& view) const;
  void check_place(const View& view) const;
  void check_overlaps();

  unsigned writes_;
  std::vector<Range> ranges_[kStreams + 1];  // the last holds the steps
  std::vector<Tensor> copies_;
  std::vector<std::pair<Handle, Handle>> copy_back_;
};

}  // namespace lk
