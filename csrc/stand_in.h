// Recognizes the stand-in device of tests/support/stand_in, whose memory is the host's.
#pragma once

#include <dlfcn.h>

#include "tensor.h"

namespace lk {

// Real accelerators use torch's PrivateUse1 device type too, and their pointers must never reach
// the CPU kernels. So the answer comes from a function that only the stand-in's library defines.
inline bool is_stand_in(Device device) {
  if (device.type != aoti_torch_device_type_privateuse1()) return false;
  void* const is_installed = dlsym(RTLD_DEFAULT, "lifelong_kernels_stand_in_is_installed");
  return is_installed && reinterpret_cast<bool (*)()>(is_installed)();
}

}  // namespace lk
