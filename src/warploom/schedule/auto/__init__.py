"""`auto`: chooses steps for a program that has none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warploom import ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.isa.targets import parse_target
from warploom.schedule.auto import plain, tensor_cores
from warploom.schedule.auto.merging import merged, without_named_inputs

if TYPE_CHECKING:  # a schedule calls `auto`, which calls the schedule's steps
    from warploom.schedule.schedule import Schedule


def schedule(start: Schedule, target: str) -> tuple[Schedule, list[str]]:
    """The schedule, and notes on what kept it from the tensor cores."""
    chip = parse_target(target)
    loops = [stmt for stmt in walk.statements(start.proc.body) if isinstance(stmt, ir.For)]
    if start.proc.grid or any(loop.kind not in ("serial", "unroll") for loop in loops):
        raise ScheduleError(
            f"auto starts from plain loops, and `{start.proc.name}` is on blocks or threads "
            "already. Apply it to wl.Schedule(kernel.trace(...))."
        )
    one_nest = merged(start)
    try:
        return tensor_cores.schedule(without_named_inputs(one_nest), chip)
    except ScheduleError as error:
        reason = str(error).splitlines()[0]
    result, notes = plain.schedule(one_nest)
    return result, [f"this does not run on tensor cores: {reason}", *notes]
