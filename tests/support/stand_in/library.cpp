// Registers the stand-in with torch. This is the only unit, as torch's headers are slow to compile.
#include <ATen/native/transformers/attention.h>

#include "autocast.h"
#include "kernel.h"

namespace stand_in {
namespace {

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
bool is_installed = false;

// As on CUDA, the memory-efficient kernel where it applies, and else the formula in plain ops.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor&,
                         const std::optional<Tensor>& mask, double dropout, bool,
                         std::optional<double>, bool) {
  const bool fused = query.dim() == 4 && query.size(1) == key.size(1) && !dropout &&
                     query.scalar_type() != kDouble && !(mask && mask->requires_grad());
  return static_cast<int64_t>(fused ? SDPBackend::efficient_attention : SDPBackend::math);
}

// Whether the op needs `run_op`. The others are made of simpler ops, on any device.
bool needs_kernel(const c10::OperatorHandle& op) {
  const std::string name = c10::toString(op.operator_name());
  if (!name.starts_with("aten::") || name == "aten::_efficientzerotensor" ||
      op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return false;
  }
  return op.hasKernelForDispatchKey(DispatchKey::CPU) || name == "aten::convolution" ||
         name == "aten::convolution_backward" ||
         (name.starts_with("aten::_foreach_") && op.hasKernelForDispatchKey(DispatchKey::CUDA));
}

// The library is never freed, so its kernels stay until the process ends.
torch::Library& new_library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void register_kernels(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name); op && needs_kernel(*op)) {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_op>());
    }
  }
  aten.impl("copy_", copy);
}

}  // namespace

extern "C" {

// csrc/stand_in.h looks this up, before it sends a PrivateUse1 tensor to the CPU kernels.
bool lifelong_kernels_stand_in_is_installed() { return is_installed; }

// The others are for Python, through ctypes.

void install_stand_in(Listener on_event) {
  RegisterPrivateUse1HooksInterface(new Hooks);  // throws if there is a real back end
  c10::SetAllocator(kType, &allocator);
  native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  register_kernels(new_library("aten", kKey));
  new_library("_", DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  register_autocast(new_library("aten", DispatchKey::AutocastPrivateUse1));
  listener = on_event;
  is_installed = true;
}

// Python has no other way to a default generator. `handle` is the `_cdata` of a torch.Generator.
void read_default_generator(c10::GeneratorImpl* handle) {
  handle->set_state(*default_generator(handle->device().index()).get_state().unsafeGetTensorImpl());
}

void write_default_generator(const c10::GeneratorImpl* handle) {
  default_generator(handle->device().index())
      .unsafeGetGeneratorImpl()
      ->set_state(*handle->get_state());
}

}  // extern "C"
}  // namespace stand_in
