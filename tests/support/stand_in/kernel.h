// The stand-in's kernels. They apply CUDA's rules, and leave the arithmetic to the CPU's kernels.
#pragma once

#include "cuda_rules.h"

namespace stand_in {

// The layers above the back end have seen the op already, and must not see it again on the aliases.
inline c10::impl::ExcludeDispatchKeyGuard only_kernels() {
  return c10::impl::ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks);
}

inline Generator host_generator(const IValue& given, Device device) {
  const Generator generator =
      given.isNone() ? default_generator(device.index()) : given.toGenerator();
  TORCH_CHECK(generator.device().type() == kType, "Expected a '", kType,
              "' device type for generator but found '", generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->host;
}

inline IValue host_argument(const Call& call, size_t i, Device device, Aliases& aliases) {
  const IValue& arg = call.args[i];
  if (call.formals[i].name() == "generator") return host_generator(arg, device);
  if (arg.isDevice()) return Device(kCPU);
  if (arg.isStorage()) return aliases.on_host(arg.toStorage());
  if (call.name == "native_batch_norm_backward" && i == 0) {
    // The CPU's kernel misreads a channels_last gradient of one sample, and CUDA's does not.
    return aliases.on_host(arg.toTensor()).clone(MemoryFormat::Contiguous);
  }
  if (is_rounded_to_tf32(call, i)) return rounded_to_tf32(aliases.on_host(arg.toTensor()));
  return map_tensors(arg, [&](const Tensor& tensor) { return aliases.on_host(tensor); });
}

// Dropout takes no generator, so the CPU's default one borrows the state of the device's.
inline void run_dropout(const Call& call, Stack* stack, Device device) {
  Generator host = at::detail::getDefaultCPUGenerator(), own = host_generator({}, device);
  const Tensor before = host.get_state();
  host.set_state(own.get_state());
  call.op.callBoxed(stack);
  own.set_state(host.get_state());
  host.set_state(before);
}

inline void run_on_aliases(const Call& call, Stack* stack, Device device) {
  const auto guard = only_kernels();
  Aliases aliases(device);
  torch::jit::drop(stack, call.args.size());
  for (size_t i = 0; i < call.args.size(); ++i) {
    stack->push_back(host_argument(call, i, device, aliases));
  }
  try {
    call.name == "native_dropout" ? run_dropout(call, stack, device) : call.op.callBoxed(stack);
  } catch (const c10::Error& error) {
    if (is_device_side(call, error)) report("assertion", call.name);
    throw;
  }
  aliases.write_back();
  for (IValue& result : std::span(*stack).last(call.op.schema().returns().size())) {
    result = map_tensors(result, [&](const Tensor& tensor) {
      if (call.name.starts_with("empty") && tensor.numel()) {  // so that a read of it shows
        std::memset(tensor.storage().mutable_data(), 0xFF, tensor.storage().nbytes());
      }
      return aliases.on_device(tensor);
    });
  }
}

// The kernel of every op but `copy_`.
inline void run_op(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, *stack);
  const std::vector<Device> devices = devices_of(call);
  if (devices.size() > 1 && call.is_foreach()) {  // the CPU's kernel takes one tensor at a time
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  TORCH_CHECK(devices.size() < 2 || call.name == "is_set_to",
              "Expected all tensors to be on the same device, but found at least two devices, ",
              devices[0], " and ", devices[1], "! (", call.name, ")");
  const Device device = devices.empty() ? Device(kType, current_index) : devices[0];
  TORCH_CHECK(!device.is_cpu() || call.name == "is_set_to", call.name,
              " on the CPU got an index or a generator that is on '", kType, "'");
  report_transfers(call);
  run_on_aliases(call, stack, device);
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (!target.numel()) return target;
  if (source.is_cpu()) report("upload", "copy_");
  if ((source.is_cpu() || target.is_cpu()) && !non_blocking) wait_for_device("copy_");
  const auto guard = only_kernels();
  Aliases aliases(target.device());
  aliases.on_host(target).copy_(aliases.on_host(source));
  if (target.is_cpu() && non_blocking) pending_downloads.delay(target);
  return target;
}

}  // namespace stand_in
