"""What a user would run without Warploom. The tuner checks each baseline, then times it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warploom.library.reference import Operands

Run = Callable[[Operands], Any]
"""Returns the output, or a dictionary of outputs. Each is reshaped to its operand's shape."""


@dataclass(frozen=True, slots=True)
class Baseline:
    """Either one `run`, or the fastest of `algorithms(example, most)`, on PyTorch operands."""

    run: Run | None = None
    algorithms: Callable[[Operands, int], Sequence[Run]] | None = None
    arrange: Callable[[Operands], Operands] = dict  # as its users hold the operands; not timed
    compiled: bool = False  # `run` goes through torch.compile
    competes: bool = True  # if not, it is only reported
