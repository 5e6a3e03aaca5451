from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

cuda_architectures: str
group_size: int  # how many 8-bit codes share a scale
max_strength: float
streams: list[str]
rule_settings: dict[str, tuple[str, ...]]  # each rule's, in order
rule_writes: dict[str, int]  # for each rule, a bit for each stream that it changes
layout_flags: tuple[int, int]
struct_layout: dict[str, int]

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str) -> None: ...
def advise_huge_pages(address: int, size: int) -> None: ...
def cuda_unavailable_reason(device: int) -> str: ...

class DictWatcher:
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
        """Checks the rows that take part, and lists their spans. It writes nothing.

        Args:
            groups: Each has its "params", and each of those has a row.
            stores: Each maps a parameter to an Entry. A later store overrides an earlier one.
            prepare: Gets (parameter, group) for the rows that must be set, to ready their entries.
            uses: For each group, the streams to take from the entries; see `table.stream_set`.
            grads: Stand in for `.grad`, in a rule that writes neither weights nor gradients.
        """

class Work:
    params_with_new_grad: list[Tensor]  # the parameters that `gather` gave a gradient to add to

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
    ) -> list[tuple[Tensor, Any, Any]]:
        """Runs a rule that only reads, or the table's own. That one writes once, however often run.

        `settings` has a dict for each group. Returns the sums, for `table.sum_all_rows`, or with
        `per_row` for `table.sum_per_row`.
        """
