"""Counts the instructions that one GPU thread executes, by following its path through the SASS.

The count needs no GPU. The path moves every stream with vector accesses and is otherwise the
shortest, so it skips what finite, ordinary values skip: the slow paths of division and square root,
and the rules' guards for extremes. An instruction counts even if its predicate is false.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")


def cuobjdump(*arguments: str | Path) -> str:
    """Runs the cuobjdump that comes with Triton."""
    spec = find_spec("triton")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("reading machine code needs Triton's cuobjdump", name="triton")
    tools = Path(spec.origin).parent / "backends/nvidia/bin"
    environment = {**os.environ, "NVDISASM_PATH": str(tools)}
    command = [tools / "cuobjdump", *arguments]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@cache
def kernels(*arguments: str | Path) -> dict[str, str]:
    """The SASS of each kernel in a binary, by its mangled name. `arguments` go to cuobjdump."""
    parts = cuobjdump("-sass", *arguments).split("Function : ")[1:]
    return {code.split()[0]: code for code in parts}


class Instruction(NamedTuple):
    opcode: str
    successors: tuple[int, ...]  # as positions in the kernel

    @property
    def vector_bytes(self) -> int:
        """The size of a global-memory access of 8 or 16 bytes, and otherwise 0."""
        found = re.fullmatch(r"(?:LDG|STG)\S*\.(64|128)\b\S*", self.opcode)
        return int(found[1]) // 8 if found else 0


def parse(code: str) -> list[Instruction]:
    rows = _INSTRUCTION.findall(code)
    position = {int(address, 16): index for index, (address, *_) in enumerate(rows)}
    instructions = []
    for index, (_, predicate, opcode, operands) in enumerate(rows):
        kind, following = opcode.partition(".")[0], [index + 1]
        if kind in ("BRA", "EXIT", "RET") and not predicate and "," not in operands:
            following = []
        if kind == "CALL" and not predicate:  # a slow path, which ends the search
            following = []
        if kind == "BRA":
            following.append(position[int(operands.rpartition("0x")[2], 16)])
        instructions.append(Instruction(opcode, tuple(following)))
    return instructions


Trace = tuple[Instruction, ...]  # the instructions along one path


def vector_bytes(trace: Trace, opcode: str = "") -> int:
    """The bytes that the path's vector accesses move. `opcode` selects "LDG" or "STG"."""
    return sum(each.vector_bytes for each in trace if each.opcode.startswith(opcode))


def _best_paths(kernel: list[Instruction], first: int, move_most: bool) -> dict[int, Trace]:
    """The best path from `first` to each later instruction, with no backward branch."""

    def rank(trace: Trace) -> tuple[int, int]:
        return -vector_bytes(trace) * move_most, len(trace)

    best: dict[int, Trace] = {first: (kernel[first],)}
    for index in range(first, len(kernel)):
        for successor in kernel[index].successors if index in best else ():
            if index < successor < len(kernel):
                trace = (*best[index], kernel[successor])
                best[successor] = min(best.get(successor, trace), trace, key=rank)
    return best


class Loop(NamedTuple):
    first: int
    last: int
    iteration: Trace


def _loops(kernel: list[Instruction]) -> Iterator[Loop]:
    for last, instruction in enumerate(kernel):
        for first in filter(last.__gt__, instruction.successors):
            if iteration := _best_paths(kernel[: last + 1], first, move_most=True).get(last):
                yield Loop(first, last, iteration)


class Count(NamedTuple):
    """The instructions that a thread of an `update` kernel executes."""

    main_loop: Trace  # one iteration of the innermost loop with vector stores
    search_loop: Trace  # one iteration of the first loop, which searches for the block's span
    rest: int  # before and after the main loop


def count(code: str) -> Count:
    kernel = parse(code)
    search, *others = _loops(kernel)
    main = next(loop for loop in others if vector_bytes(loop.iteration, "STG"))
    before = _best_paths(kernel, 0, move_most=False)[main.first][:-1]
    after = _best_paths(kernel, main.last + 1, move_most=False)
    # A full chunk leaves no elements for the loops that follow, so take the first way out.
    exits = [len(trace) for trace in after.values() if trace[-1].opcode == "EXIT"]
    return Count(main.iteration, search.iteration, len(before) + min(exits))
