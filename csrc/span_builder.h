// Checks tensors and turns them into spans. Every error is raised before any tensor is written.
#pragma once

#include <optional>
#include <vector>

#include "overlap.h"

namespace lk {

// A span's *operands* are its streams, followed by its step count.
constexpr int kStep = kNumStreams, kNumOperands = kNumStreams + 1;

struct Operand {
  Handle tensor = nullptr;  // null if the span has no such operand
  ArgumentName name = {};
};

// Builds the spans of one call on one device.
//
// Kernels traverse all streams in the memory order of the span's *reference* tensor: the weight, or
// the gradient if there is no weight. A tensor with other strides is *staged*: the span points to a
// temporary copy in the right order.
class SpanBuilder {
 public:
  // `writes` is the set of streams that the call changes.
  SpanBuilder(Device device, unsigned writes);

  // Checks the operands against each other, and returns their span. Appends the memory that they
  // occupy to `ranges`, for the caller's overlap check.
  Span build(std::span<const Operand, kNumOperands> operands, std::vector<MemoryRange>& ranges);

  // Adds one stream to a span. With `force_copy`, the tensor is staged whatever its strides.
  void add_stream(Span& span, int stream, const TensorView& view, const TensorView& reference,
                  bool force_copy = false);

  // Checks one operand. A sparse tensor is converted to a dense one, unless the call writes it.
  TensorView view_of(int stream, Operand operand);

  // Checks a one-element tensor, and copies it to this device if it is on another.
  DeviceScalar device_scalar(Operand operand);
  // Sets a span's learning rate from a tensor. A CPU tensor is read now, and any other by the
  // kernel.
  void set_lr(Span& span, Handle lr);

  // The number of temporary copies made so far.
  size_t staged_count() const { return copies_.size(); }
  // Copies the staged tensors that the rule wrote back to their originals. Call it after the
  // kernel.
  void copy_back();

  Device device;
  std::vector<Span> spans;

 private:
  TensorView add_scales(Span& span, int stream, Operand operand, const TensorView& codes,
                        const TensorView& reference);
  char* stage(const TensorView& view, Dims order, bool written);
  void check_device(const TensorView& view) const;

  unsigned writes_;
  std::vector<Tensor> copies_;
  std::vector<std::pair<Handle, Handle>> copy_back_;
};

}  // namespace lk
