"""The process-wide state that one test could leave behind for the next, and how to restore it."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lifelong_kernels import _C


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]

    def read(self):
        try:
            return self.get()
        except RuntimeError:  # torch's older TF32 flags raise while the newer ones contradict them
            return "unreadable"


def attribute(owner, name):
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def backend_flag(path):
    *parents, name = path.split(".")
    owner = torch.backends
    for parent in parents:
        owner = getattr(owner, parent)
    return attribute(owner, name)


def contents(mapping):
    return Setting(mapping.copy, lambda saved: (mapping.clear(), mapping.update(saved)))


def set_default_device(device):
    # Naming the CPU would leave a torch function mode active, which None removes.
    torch.set_default_device(None if device.type == "cpu" else device)


def environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def set_environment(saved):
    for name in environment().keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def logging_levels():
    loggers = logging.root, *logging.root.manager.loggerDict.values()
    return {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}


def set_logging_levels(saved):
    for logger, level in saved.items():
        if logger.level != level:
            logger.setLevel(level)


def accelerate_states():
    """Every instance of these classes shares one dictionary, which the first instance fills."""
    state = sys.modules.get("accelerate.state")
    classes = (state.PartialState, state.AcceleratorState, state.GradientState) if state else ()
    return {kind: dict(kind._shared_state) for kind in classes}


def set_accelerate_states(saved):
    for kind in accelerate_states():
        contents(kind._shared_state).set(saved.get(kind, {}))


# Setting one of these can overwrite later ones, so they are restored in this order.
BACKEND_FLAGS = [
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_tf32",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
]
GLOBAL_MODULE_HOOKS = {
    name: hooks
    for name, hooks in vars(torch_module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
}

# A test that changes one of these must change it back, and so must the library.
SETTINGS = {
    "instruction set": Setting(_C.instruction_set, _C.use_instruction_set),
    "thread count": Setting(torch.get_num_threads, torch.set_num_threads),
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": Setting(torch.get_default_device, set_default_device),
    "grad mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **{
        f"{device} autocast": Setting(
            partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)
        )
        for device in ("cpu", "cuda")
    },
    "deterministic algorithms": Setting(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    ),
    "matmul precision": Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    **{f"torch.backends.{path}": backend_flag(path) for path in BACKEND_FLAGS},
    "attention fast path": Setting(
        torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    ),
    **{
        f"{kernel} attention": Setting(
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "swapping parameters on conversion": Setting(
        torch.__future__.get_swap_module_params_on_conversion,
        torch.__future__.set_swap_module_params_on_conversion,
    ),
    "overwriting parameters on conversion": Setting(
        torch.__future__.get_overwrite_module_params_on_conversion,
        torch.__future__.set_overwrite_module_params_on_conversion,
    ),
    **{f"nn.Module's {name}": contents(hooks) for name, hooks in GLOBAL_MODULE_HOOKS.items()},
    "global optimizer pre-hooks": contents(_global_optimizer_pre_hooks),
    "global optimizer post-hooks": contents(_global_optimizer_post_hooks),
    "process group": Setting(dist.is_initialized, lambda _: dist.destroy_process_group()),
    "working directory": Setting(os.getcwd, os.chdir),
    "garbage collection": Setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
}
# Trainer, Lightning and torch.compile change these in normal use, so no test is at fault.
THIRD_PARTY_SETTINGS = {
    "environment variables": Setting(environment, set_environment),
    "logging levels": Setting(logging_levels, set_logging_levels),
    "accelerate's shared state": Setting(accelerate_states, set_accelerate_states),
    "argument validation": attribute(torch.distributions.Distribution, "_validate_args"),
    "kind of global backward hooks": attribute(torch_module, "_global_is_full_backward_hook"),
}


@contextmanager
def restoring(settings):
    """Restores `settings` on exit. Yields a dictionary that then describes those that changed."""
    saved, changes = {name: setting.read() for name, setting in settings.items()}, {}
    try:
        yield changes
    finally:
        for name, setting in settings.items():
            if (current := setting.read()) != saved[name]:
                changes[name] = saved[name], current
        for name, setting in settings.items():
            if setting.read() != saved[name]:
                setting.set(saved[name])


@contextmanager
def using(name, value):
    """Sets one of SETTINGS for the length of a `with` block."""
    with restoring({name: SETTINGS[name]}):
        SETTINGS[name].set(value)
        yield


instruction_set = partial(using, "instruction set")
thread_count = partial(using, "thread count")

# torch's three ways to let CUDA's float32 matrix products round to TF32: a setting, and its value.
TF32_SWITCHES = {
    "precision": ("matmul precision", "high"),
    "allow_tf32": ("torch.backends.cuda.matmul.allow_tf32", True),
    "fp32_precision": ("torch.backends.cuda.matmul.fp32_precision", "tf32"),
}


@contextmanager
def tf32_matmul(switch="precision"):
    """Allows TF32 inside the block, which must leave all settings as it found them."""
    with restoring(SETTINGS):
        name, value = TF32_SWITCHES[switch]
        SETTINGS[name].set(value)
        with restoring(SETTINGS) as changes:
            yield
        assert not changes
