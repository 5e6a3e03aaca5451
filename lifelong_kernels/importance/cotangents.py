"""What an estimator sends back through the output."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from .passes import Run


class Cotangents(NamedTuple):
    passes: int
    each: Iterator[Tensor]  # one for each backward pass
    weight: float = 1.0  # of the result, in the sum

    @classmethod
    def single(cls, cotangent: Tensor, weight: float = 1.0) -> "Cotangents":
        return cls(1, map(list.pop, [[cotangent]]), weight)  # which keeps no reference, once used

    def aimed(self, run: Run, again: Callable[[], Run]) -> Iterator[Run]:
        """A run for each pass. It is made `again` unless its graph is known to bear another."""
        keep = False
        for index in range(self.passes):
            if index and not keep:
                run = again()
            if run.graph is None:
                return
            keep = index + 1 < self.passes and run.graph.reusable
            run.aim(self.each, keep)
            yield run


Objective = Callable[[Run], Cotangents]
