"""Which module made each autograd node and hook, so that the log can name the layer at fault."""

import logging
from bisect import bisect_right
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .._compat.autograd import Node, sequence_nr
from .._compat.hooks import next_hook_id

log = logging.getLogger("lifelong_kernels")


class Timeline:
    """Records one forward pass, until `undo` closes. That slows the pass, so it happens only if the
    log is on. Nodes and hooks are numbered in the order of their creation."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        # From this node number and this hook id on, the module of that name was running.
        self._events: list[Any] = [(-1, -1, "")]
        if log.isEnabledFor(logging.INFO):
            self._names, self._stack = {m: name for name, m in model.named_modules()}, [""]
            undo.enter_context(register_module_forward_pre_hook(self._enter))
            undo.enter_context(register_module_forward_hook(self._leave, always_call=True))

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._stack.append(self._names.get(module, self._stack[-1]))
        self._events.append((sequence_nr(), next_hook_id(), self._stack[-1]))

    def _leave(self, *_: Any) -> None:
        self._stack.pop()
        self._events.append((sequence_nr(), next_hook_id(), self._stack[-1]))

    def describe_node(self, node: Node) -> str:
        return node.name() + self._module_at(sequence_nr(node), 0)

    def describe_hook(self, hook_id: int) -> str:
        return "a gradient hook" + self._module_at(hook_id, 1)

    def _module_at(self, number: int, column: int) -> str:
        name = self._events[bisect_right(self._events, number, key=lambda e: e[column]) - 1][2]
        return name and f" in the module {name!r}"
