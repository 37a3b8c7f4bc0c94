"""From any `Proc` to the one program that the simulator runs and the emitter prints."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from warploom.ir import Proc, verify
from warploom.ir.collector import collector_paused
from warploom.isa.targets import Target
from warploom.lower.binding import bind_loops
from warploom.lower.binding.overflow import largest_indices
from warploom.lower.bounds import check_bounds
from warploom.lower.calls import describe_launch, encode_calls
from warploom.lower.fragments import check_ownership, expand_elements
from warploom.lower.inline import inline_calls
from warploom.lower.launch import Launch, to_formula
from warploom.lower.layouts import assign_layouts
from warploom.lower.limits import check_target
from warploom.lower.shared import plan_shared
from warploom.lower.tiles.expansion import expand_tiles
from warploom.schedule.tree import refuse_while_loops

__all__ = ["Lowered", "lower"]


@dataclass(frozen=True, slots=True)
class Lowered:
    """An explicit program with nothing left to decide.

    It calls only instructions, each with its assembly. Its loops are serial or unrolled, every
    buffer that it allocates has a layout, and each shared one an offset in bytes.
    """

    proc: Proc
    launch: Launch
    target: Target
    shared_offsets: Mapping[str, int]


@collector_paused()
def lower(proc: Proc, target: Target) -> Lowered:
    """Raises `TargetError` for what the target lacks, and `Error` for operands that do not fit."""
    verify(proc)
    proc = inline_calls(proc)
    if proc.grid is None:
        refuse_while_loops(proc)
    indices = (
        largest_indices(proc) if proc.grid is None else tuple(map(to_formula, proc.grid.indices))
    )
    if proc.grid is None:
        proc = bind_loops(proc)
    proc = expand_tiles(assign_layouts(proc), target)
    offsets, shared_bytes = plan_shared(proc)
    check_target(proc, target, shared_bytes)
    proc = expand_elements(proc)
    check_ownership(proc)
    proc = encode_calls(check_bounds(proc))
    launch = replace(describe_launch(proc, shared_bytes), indices=indices)
    return Lowered(proc, launch, target, offsets)
