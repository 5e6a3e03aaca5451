"""`torch.standin`, which is to the stand-in what `torch.cuda` is to CUDA."""

import ctypes
from contextlib import nullcontext
from types import ModuleType

import torch


class DeviceModule(ModuleType):
    Stream, Event = torch.Stream, torch.Event
    current_device = staticmethod(torch.accelerator.current_device_index)
    current_stream = staticmethod(torch.accelerator.current_stream)
    set_device = staticmethod(torch.accelerator.set_device_index)
    synchronize = staticmethod(torch.accelerator.synchronize)

    def __init__(self, device_type, library):
        super().__init__(f"torch.{device_type}")
        self._type, self._library = device_type, library

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return torch.accelerator.device_index(self._indexed(device).index)

    def stream(self, stream):
        return nullcontext()

    def get_rng_state(self, device=None):
        generator = torch.Generator(self._indexed(device))
        self._library.read_default_generator(ctypes.c_void_p(generator._cdata))
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator = torch.Generator(self._indexed(device)).set_state(state)
        self._library.write_default_generator(ctypes.c_void_p(generator._cdata))

    def manual_seed_all(self, seed):
        for index in range(self.device_count()):
            self.set_rng_state(torch.Generator(self._type).manual_seed(seed).get_state(), index)

    def _indexed(self, device):
        index = device if isinstance(device, int) else torch.device(device or self._type).index
        return torch.device(self._type, self.current_device() if index is None else index)
