"""Switches off TF32, in which GPUs round the factors of a float32 product to 10 bits.

torch has an older and a newer setting for each kind of op. Reading the older raises unless the two
agree, so we set both.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from threading import Lock
from typing import Any

import torch

_backends: Any = torch.backends
_MATMULS = _backends.mkldnn.matmul, _backends.cuda.matmul  # the CPU's settings, and the others'
_REDUCED = {"tf32": torch.float16, "bf16": torch.bfloat16}  # a dtype with as many bits


def float32_matmul_dtype(device: torch.device) -> torch.dtype:
    """A dtype that is as precise as the factors of a float32 matrix product on that device."""
    return _REDUCED.get(_MATMULS[device.type != "cpu"].fp32_precision, torch.float32)


def disable_tf32_convolutions(undo: ExitStack) -> None:
    """cuDNN uses TF32 by default, for recurrent layers too."""
    cudnn = _backends.cudnn
    ops = cudnn.conv, cudnn.rnn
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:
        allowed = all(op.fp32_precision != "tf32" for op in ops)  # the opposite of the newer
    _restore_later(ops, undo)
    undo.callback(setattr, cudnn, "allow_tf32", allowed)
    cudnn.allow_tf32 = False
    for op in ops:
        op.fp32_precision = "ieee"


class _ExactMatmul:
    """A context in which float32 matrix products keep all their bits.

    The settings are global, and autograd calls hooks from a thread for each device. So the first
    thread to enter changes them, and the last to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if any(op.fp32_precision in _REDUCED for op in _MATMULS):
                self._disable_rounding()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _disable_rounding(self) -> None:
        _restore_later(_MATMULS, self._undo)
        with suppress(RuntimeError):  # then only the newer setting is in use
            older = torch.get_float32_matmul_precision()
            self._undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        for op in _MATMULS:
            op.fp32_precision = "ieee"


exact_matmul = _ExactMatmul()


def _restore_later(ops: Iterable[Any], undo: ExitStack) -> None:
    def restore(op: Any, precision: str) -> None:
        op.fp32_precision = "none"  # so that a value that was inherited stays so
        if op.fp32_precision != precision:
            op.fp32_precision = precision

    for op in ops:
        undo.callback(restore, op, op.fp32_precision)
