from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

cuda_architectures: str  # such as "80 90"; empty if the build has no CUDA code
group_size: int  # how many 8-bit codes share a scale
max_strength: float
streams: list[str]  # the names of enum Stream in csrc/span.h
rule_settings: dict[str, tuple[str, ...]]  # for each rule, the names of its settings in order
rule_writes: dict[str, int]  # for each rule, a bit mask of the streams that it changes
layout_flags: tuple[int, int]  # Layout::kStochastic and Layout::kMisaligned
struct_layout: dict[str, int]  # sizes and field offsets of Span and CallScalars, in units of int64

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str) -> None: ...
def advise_huge_pages(address: int, size: int) -> None: ...
def chunk_size(layout: int, is_reduction: bool) -> int: ...  # slots for each GPU thread block
def cuda_unavailable_reason(device: int) -> str: ...
def project(weight: Tensor, directions: Tensor, out: Tensor) -> None: ...  # csrc/low_rank/backend.h

class DictWatcher:
    """Tells whether dicts changed since the last call; see csrc/table/dict_watcher.h."""

    def changed(self, dicts: Iterable[Any], keys: tuple[str, ...]) -> bool: ...

class Table:
    rounding_seeds: list[int]  # for stochastic rounding; a row past the end uses its position

    def __init__(self, rule: str, keys: Sequence[Mapping[str, str]]) -> None: ...
    def collect_work(
        self,
        groups: list[dict[str, Any]],
        stores: tuple[Mapping[Tensor, Any], ...],
        prepare: Callable[[list[tuple[Tensor, int]]], object] | None = None,
        used_streams: list[int] | None = None,
        grads: list[Any] | None = None,
    ) -> Work:
        """Checks the rows that take part in a call, and returns their spans. Runs no kernel.

        Args:
            groups: Parameter groups. Each parameter in a group's "params" gets one row.
            stores: Dicts from parameters to StateEntry. A later store overrides an earlier one.
            prepare: Called with (parameter, group index) for each row that is new or stale, so that
                it can create or convert the row's entries.
            used_streams: For each group, the `table.stream_set` to take from the entries.
            grads: For each row, a tensor to read in place of `.grad`. Only for rules that write
                neither weights nor gradients.
        """

class Work:
    params_with_new_grad: list[Tensor]  # parameters whose missing `.grad` was created as zeros

    def run(
        self,
        rule: str,
        settings: list[dict[str, Any]],
        strength: float | Tensor,
        backend: str,
        grad_scale: Any = None,
        found_inf: Any = None,
        stochastic: bool = False,
        per_row: bool = False,
        low_rank_steps: dict[Tensor, Any] | None = None,
    ) -> list[tuple[Tensor, Any, Any]]:
        """Runs the table's rule, or any read-only rule, on the collected spans.

        Running the table's rule again only finishes what an exception interrupted.

        Args:
            settings: For each group, the rule's settings by name.
            per_row: Keep a reduction's sum for each row apart.
            low_rank_steps: For a parameter with a low-rank term, a `FusedStep` of
                optim/low_rank_step.py, or a function that takes the parameter's step.

        Returns:
            For a reduction, a tuple for each device and set of ranks: the sums, the ranks that
            share them, and the rows' positions. Pass the list to `table.sum_all_rows`, or with
            `per_row` to `table.sum_per_row`.
        """
