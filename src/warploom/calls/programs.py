"""From a request to a function of addresses that launches its kernels, or simulates them."""

import functools
import itertools
import operator
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from warploom import dispatch, isa, lang, runtime
from warploom.calls import overlapping_rows
from warploom.errors import SimulationError
from warploom.ir import Proc
from warploom.ir.dtypes import f32
from warploom.library import (
    H100,
    Config,
    Gpu,
    Plan,
    Problem,
    Recipe,
    Scalar,
    Step,
    Strided,
    families,
    operator_of,
    spell,
)
from warploom.library.request import Request, Signature
from warploom.runtime.arrays import host_view

SCRATCH_ALIGNMENT_BYTES = 256
MOST_SIMULATED_PRODUCTS = 1 << 31
MOST_SIMULATED_BYTES = 64 << 20
MOST_SIMULATED_LAUNCHES = 256

_PACKAGE = f"{Path(__file__).parents[1]}/"

Launch = Callable[..., None]
Run = Callable[[int, list[Any]], None]

_warned: set[str] = set()


@dataclass(frozen=True, slots=True)
class Program:
    """`run(stream, values)` does the work, and may change `values`.

    That list holds the call's numbers, then its arrays' addresses, then, if `scratch_bytes` is not
    0, the address of that much memory.
    """

    run: Run
    scratch_bytes: int = 0


def build_program(request: Request, signature: Signature, device: int | None) -> Program:
    if all(0 in result.shape for result in request.results.values()):
        return Program(lambda stream, values: None)
    slots = (*signature.numbers, *signature.arrays)

    def build(config: Config, gpu: Gpu) -> Program:
        plan = families.plan(request.problem, config, request.operands, gpu)
        plan = overlapping_rows.for_device(plan, device, gpu)
        return _link(_with_stored_numbers(plan, request, signature), request, slots, device, gpu)

    if request.choice:
        return build(*request.choice)
    if device is None:
        refuse_if_large(request)
    gpu = H100 if device is None else dispatch.gpu_at(device)
    config, program = dispatch.serve(request.problem, gpu, lambda c: (c, build(c, gpu)))
    _warn_once(request.problem, config, gpu)
    return program


def launch_once(
    steps: Sequence[Step], arrays: Mapping[str, runtime.Array], place: runtime.Place
) -> None:
    """Runs launches that have no numbers and no scratch memory. `arrays` holds their bases."""
    device = place.device
    for step in steps:
        launch = (
            _simulated(step) if device is None else _bound(step, device, dispatch.gpu_at(device))
        )
        views = (argument for argument in step.arguments if isinstance(argument, Strided))
        launch(
            place.stream, *(arrays[x.base].address + x.offset * x.dtype.size_bytes for x in views)
        )


def load(recipe: Recipe, gpu: Gpu) -> runtime.Kernel:
    return runtime.load(
        recipe.key, gpu.target, lambda: recipe.build(*recipe.arguments), recipe.may_spill
    )


def _link(
    plan: Plan, request: Request, slots: Sequence[str], device: int | None, gpu: Gpu
) -> Program:
    places = {name: (index, 0) for index, name in enumerate(slots)}
    scalars, scratch_bytes = dict(places), 0
    for name, size in plan.scratch_bytes.items():
        places[name] = len(slots), scratch_bytes
        scratch_bytes += max(1, -(-size // SCRATCH_ALIGNMENT_BYTES)) * SCRATCH_ALIGNMENT_BYTES
    given = len(slots) + bool(scratch_bytes)
    shifted: dict[tuple[int, int], int] = {}  # the further values, each an address plus an offset

    def slot(argument: Strided | Scalar) -> int:
        if isinstance(argument, Scalar):
            return scalars[argument.name][0]
        index, offset = places[argument.base]
        offset += argument.offset * argument.dtype.size_bytes
        return shifted.setdefault((index, offset), given + len(shifted)) if offset else index

    steps = []
    for step in plan.steps:
        picked = [slot(a) for a in step.arguments if isinstance(a, Strided | Scalar)]
        launch = _simulated(step) if device is None else _bound(step, device, gpu)
        steps.append((launch, _picker(picked)))
    offsets = tuple(shifted)

    def run(stream: int, values: list[Any]) -> None:
        for index, offset in offsets:
            values.append(values[index] + offset)
        for launch, pick in steps:
            launch(stream, *pick(values))

    whole = _looped(run, request, slots) if request.loops else run
    if device is None and scratch_bytes:
        return Program(_with_host_scratch(whole, scratch_bytes))
    return Program(whole, scratch_bytes)


def _picker(indices: Sequence[int]) -> Callable[[list[Any]], Any]:
    if len(indices) == 1:  # one index would give the value, and not a sequence of one
        return operator.itemgetter(slice(indices[0], indices[0] + 1))
    return operator.itemgetter(*indices)


def _looped(run: Run, request: Request, slots: Sequence[str]) -> Run:
    sizes = {operand.base: operand.dtype.size_bytes for operand in request.operands.values()}
    ranges = [range(loop.extent) for loop in request.loops]
    moving = [
        (slots.index(base), steps)
        for base, size in sizes.items()
        if any(steps := [loop.strides.get(base, 0) * size for loop in request.loops])
    ]

    def run_each(stream: int, values: list[Any]) -> None:
        for position in itertools.product(*ranges):
            moved = values.copy()
            for index, steps_bytes in moving:
                moved[index] += sum(map(operator.mul, position, steps_bytes))
            run(stream, moved)

    return run_each


def _bound(step: Step, device: int, gpu: Gpu) -> Launch:
    arguments = [runtime.PER_CALL if isinstance(a, Scalar) else a for a in step.arguments]
    return load(step.recipe, gpu).bind(device, arguments).launch


def _simulated(step: Step) -> Launch:
    from warploom import sim  # only a call on host arrays pays for loading it

    proc = _traced(step.recipe)

    def launch(stream: int, *values: Any) -> None:
        remaining = iter(values)

        def actual(argument: Strided | Scalar | float) -> Any:
            if isinstance(argument, Strided):
                return host_view(next(remaining), argument.dtype, argument.shape, argument.strides)
            return next(remaining) if isinstance(argument, Scalar) else argument

        sim.simulate(proc, *map(actual, step.arguments))

    return launch


@functools.lru_cache(maxsize=256)
def _traced(recipe: Recipe) -> Proc:
    return recipe.build(*recipe.arguments)


def _with_host_scratch(run: Run, size_bytes: int) -> Run:
    def run_with_scratch(stream: int, values: list[Any]) -> None:
        # Every bit set is NaN in each float type, so a read of what was never written shows.
        memory = np.full(size_bytes + SCRATCH_ALIGNMENT_BYTES, 0xFF, np.uint8)
        start = memory.ctypes.data
        run(stream, [*values, start + -start % SCRATCH_ALIGNMENT_BYTES])

    return run_with_scratch


def _with_stored_numbers(plan: Plan, request: Request, signature: Signature) -> Plan:
    """An operand whose base is one of the call's numbers is first stored in scratch memory."""
    names = [x.base for x in request.operands.values() if x.base in signature.numbers]
    recipe = Recipe(_build_store, ())
    stores = (Step(recipe, (Strided.packed(name, f32, 1), Scalar(name))) for name in names)
    scratch_bytes = {**plan.scratch_bytes, **dict.fromkeys(names, f32.size_bytes)}
    return Plan((*stores, *plan.steps), scratch_bytes)


def _build_store() -> Proc:
    @lang.kernel
    def store_scale(cell: Any, value: Any) -> None:
        lang.launch(1, threads=32)
        with lang.when(isa.thread_index() == 0):
            cell[0] = value

    return store_scale.trace(lang.tensor(f32, 1), f32)


def refuse_if_large(request: Request) -> None:
    problem, repeats = request.problem, request.repeats
    for amount, most, unit in [
        (problem.flops // 2 * repeats, MOST_SIMULATED_PRODUCTS, "multiply-adds"),
        (problem.bytes_moved * repeats, MOST_SIMULATED_BYTES, "bytes of operands"),
        (repeats, MOST_SIMULATED_LAUNCHES, "launches"),
    ]:
        if amount > most:
            raise SimulationError(
                f"host arrays run in the simulator, which takes up to {most:,} {unit} a call, and "
                f"{spell(problem)} has {amount:,}. Move the arrays to a GPU, or check a "
                "smaller problem."
            )


def _warn_once(problem: Problem, config: Config, gpu: Gpu) -> None:
    declared = operator_of(problem)
    reason = declared.warning and declared.part("warning")(problem, config, gpu)
    # Sizes change from call to call, and the cause is the same.
    if reason and (cause := re.sub(r"\d", "", reason)) not in _warned:
        _warned.add(cause)
        warnings.warn(f"{spell(problem)} {reason}", RuntimeWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return level
