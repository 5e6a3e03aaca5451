"""Saving, replaying and seeding torch's default random number generators."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from .placement import model_devices


class RandomState:
    """A snapshot of the default generators: the CPU's, and those of the given devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type != "cpu"
        }

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)

    @contextmanager
    def replayed(self, seed: int | None = None) -> Iterator[None]:
        """Draws from this snapshot, or from `seed`. Afterwards it is as if nothing was drawn."""
        current = RandomState(self._accelerators)
        try:
            if seed is None:
                self.restore()
            else:
                torch.default_generator.manual_seed(seed)
                for device in self._accelerators:
                    state = torch.Generator(device).manual_seed(seed).get_state()
                    torch.get_device_module(device).set_rng_state(state, device)
            yield
        finally:
            current.restore()


def seeded(model: nn.Module, seed: int) -> AbstractContextManager[None]:
    """Seeds the generators of the model's devices inside the block, and restores them after it."""
    return RandomState(model_devices(model)).replayed(seed)
