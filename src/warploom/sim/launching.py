"""From a program and its arguments to a finished run."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from warploom import ir
from warploom.errors import Error, SimulationError, a_type
from warploom.isa.targets import Target, parse_target
from warploom.lower import Lowered, lower
from warploom.lower.launch import Binding, bind
from warploom.sim import host, limits
from warploom.sim.arithmetic import number
from warploom.sim.limits import MAX_STEPS
from warploom.sim.machine import Machine
from warploom.sim.program import PythonKernel
from warploom.sim.scheduler import ThreadScheduler

SMS = 4
_MOST_PROGRAMS = 64


class _Same:
    """Keys a cache by identity: equal programs may come from different source lines."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@functools.lru_cache(_MOST_PROGRAMS)
def _lowered(proc: _Same, target: Target) -> Lowered:
    return lower(proc.value, target)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(lowered: _Same) -> PythonKernel:
    return PythonKernel(lowered.value)


def simulate(
    proc: ir.Proc,
    *arguments: Any,
    target: str | Target = "sm_90a",
    checks: bool = True,
    sms: int = SMS,
    max_steps: int = MAX_STEPS,
    reverse: bool = False,
) -> None:
    """Runs the program that `wl.compile` would emit, on the CPU and in place.

    Arrays are NumPy's or CPU tensors, with any strides. A race, a deadlock or a bad access raises
    `SimulationError`, as does a run of more than `max_steps`. `checks=False` computes the values
    alone. `sms` blocks are resident at once, so a persistent grid is cut to that many. With
    `reverse` the last block starts first, which shows a kernel that relies on their order.
    """
    if not isinstance(proc, ir.Proc):
        raise Error(
            f"wl.simulate takes a traced program, not {a_type(proc)}. Pass "
            "kernel.trace(...), or a schedule's `proc`."
        )
    lowered = _lowered(_Same(proc), parse_target(target))
    run(lowered, arguments, checks, sms, max_steps, reverse)


def run(
    lowered: Lowered,
    given: Sequence[Any],
    checks: bool,
    sms: int,
    max_steps: int,
    reverse: bool = False,
) -> None:
    """`simulate`, for a program that is lowered already."""
    # Only addresses are used from here on, and `given` keeps their memory alive.
    parameters, arguments = lowered.launch.parameters, given
    if len(given) == len(parameters):  # else `bind` refuses them
        arguments = tuple(map(host.describe, parameters, given))
    program, binding, grid, resident = _admit(lowered, arguments, sms, max_steps)
    scalars = _scalars(lowered, arguments, binding)
    machine = Machine(program.info, arguments, grid, checks, max_steps)
    saved, apart = machine.memory.save(), 0
    try:
        with np.errstate(all="ignore"):
            while True:
                scheduler = ThreadScheduler(program, machine, resident, apart, reverse)
                if scheduler.run(scalars):
                    break
                # Warps that share a role run in step, which is fast and is one legal order. Where
                # some of them then wait for the others, start again with those warps apart.
                if not scheduler.held_back():
                    raise scheduler.deadlock()
                apart |= scheduler.held_back()
                for view, copy in saved:
                    view[...] = copy
                machine = Machine(program.info, arguments, grid, checks, max_steps)
    except OverflowError as error:
        raise machine.held_report or SimulationError(
            f"integer overflow in `{lowered.proc.name}`: {error}. Compute it in 64 bits, with "
            "wl.cast(..., wl.i64)."
        ) from None
    except SimulationError as error:
        raise machine.held_report or error from None
    finally:
        if machine.printed:
            print("".join(machine.printed), end="", flush=True)
    if machine.held_report:
        raise machine.held_report


def _admit(
    lowered: Lowered, arguments: Sequence[Any], sms: int, max_steps: int
) -> tuple[PythonKernel, Binding, tuple[int, ...], int]:
    """The compiled program, the sizes, the grid, and how many clusters are resident."""
    for name, count in (("sms", sms), ("max_steps", max_steps)):
        if not isinstance(count, int) or count < 1:
            raise Error(f"`{name}` is a positive integer, not {count!r}.")
    launch = lowered.launch
    binding, program = bind(launch, arguments), _program(_Same(lowered))
    resident, (x, y, z) = max(1, sms // launch.cluster), binding.blocks
    grid = min(x, resident * launch.cluster) if launch.persistent else x, y, z
    limits.check(program.info, arguments, binding.values, grid, max_steps)
    return program, binding, grid, resident


def _scalars(lowered: Lowered, arguments: Sequence[Any], binding: Binding) -> list[Any]:
    """The values of the scalar parameters and then the sizes. Checks the arrays' addresses."""
    values = []
    for parameter, argument in zip(lowered.launch.parameters, arguments, strict=True):
        dtype = parameter.dtype
        if parameter.shape is not None:
            wanted = min(
                max(parameter.alignment_bytes, dtype.size_bytes), host.HOST_ALIGNMENT_BYTES
            )
            if argument.address % wanted and 0 not in argument.shape:
                raise SimulationError(
                    f"misaligned access: `{parameter.name}` starts {argument.address % wanted} "
                    f"bytes past a multiple of {wanted}, which the kernel needs. Pass a copy."
                )
        elif dtype.is_float:
            values.append(number(ir.const(host.real(parameter, argument), dtype).value, dtype))
        else:
            values.append(ir.const(binding.values[parameter.name], dtype).value)
    return [*values, *(binding.values[size.name] for size in lowered.proc.sizes)]
