// Checks tensors and describes them as spans. Every refusal comes before the first write.
#pragma once

#include <optional>
#include <vector>

#include "claims.h"

namespace lk {

// A span's tensors are its streams, and then its count of steps.
constexpr int kStep = kStreams, kOperands = kStreams + 1;

struct Operand {
  Handle tensor = nullptr;  // null if the span lacks it
  Name name = {};
};

// The work of one call on one device.
class Spans {
 public:
  // `writes` is the set of streams that the call changes.
  Spans(Place place, unsigned writes);

  // Checks the operands fully, against the first, and lists their memory in `claims`.
  Span describe(std::span<const Operand, kOperands> operands, std::vector<Claim>& claims);

  // Gives a span one more stream. With `apart`, the span gets a copy of it.
  void add(Span& span, int stream, const View& view, const View& lead, bool apart = false);

  // A sparse tensor is made dense, unless the call writes it.
  View view_of(int stream, Operand operand);

  // One number, which is copied here if it lies on another device.
  LiveScalar live(Operand operand);
  // The same for a rate, which is read now if it lies on the CPU.
  void set_lr(Span& span, Handle lr);

  // A tensor whose memory is not in its lead's order is walked in a staged copy.
  size_t staged() const { return copies_.size(); }
  // Copies the results of staged tensors back. Call it after the walk.
  void finish();

  Place place;
  std::vector<Span> list;

 private:
  View add_scales(Span& span, int stream, Operand operand, const View& codes, const View& lead);
  char* stage(const View& view, Dims order, bool written);
  void check_place(const View& view) const;

  unsigned writes_;
  std::vector<Tensor> copies_;
  std::vector<std::pair<Handle, Handle>> copy_back_;
};

}  // namespace lk
