"""The figures that an explanation shows, and that its verdict quotes."""

import collections
import math
from dataclasses import dataclass

import numpy as np

from warploom.diagnosis.accesses import SECTOR_BYTES
from warploom.diagnosis.chips import WARP_THREADS
from warploom.diagnosis.model import TimeModel
from warploom.diagnosis.opcodes import PIPE_NAMES

_HOT_SHARE = 0.3  # with no loop this hot, the whole kernel is described
_WAITS_HIDDEN = 32  # other warps fill a wait, so a cycle of it counts for less than one of a pipe
_SHARED_WINDOW_BYTES = 1 << 24


@dataclass(frozen=True, slots=True)
class HotCode:
    """The loop in which most time goes, or else the whole kernel. Counts are for one pass."""

    is_loop: bool
    place: str | None
    share: float
    passes: float  # that the busiest warp makes
    opcodes: dict[str, float]
    kinds: dict[str, float]
    load_widths: dict[int, float]  # how many global loads there are of each width
    pipe: str
    pipe_cycles: float  # of one SM

    @property
    def instructions(self) -> float:
        return sum(self.kinds.values())


@dataclass(frozen=True, slots=True)
class Metrics:
    """Totals are for the whole grid. `bank_ways` and `scatter` are 1 at best."""

    hot: HotCode
    read_bytes: float
    written_bytes: float
    flops: float
    tensor_flops: float
    instructions: float  # that warps issue
    load_bytes: float  # of a thread's mean global load
    conversions: float  # that threads run
    conversions_per_element: float | None
    conversions_per_byte: float | None  # loaded
    local_share: float  # of the instructions
    bank_ways: float
    worst_bank_ways: float
    scatter: float  # sectors touched, over those that would hold the same bytes
    lines_per_access: float
    blind_share: float  # of the global accesses, whose addresses are unknown
    waves: float


def gather(model: TimeModel) -> Metrics:
    work, total = model.work, model.work.total
    runs, lanes, loads = total["runs"], total["lanes"], model.is_load
    read, written = model.moved_bytes()
    flops = lanes / WARP_THREADS * model.flops
    conversions = float(lanes @ model.converts)
    loaded_bytes = float((lanes * model.width_bytes) @ loads) + model.arriving_bytes
    elements = _elements_loaded(model, loads)
    ways = _ratios(total["passes"], total["least_passes"]) * model.is_shared
    return Metrics(
        _hot_code(model),
        read,
        written,
        flops=float(flops.sum()),
        tensor_flops=float(flops @ work.of_kind("tensor")),
        instructions=float(runs.sum()),
        load_bytes=model.mean_width_bytes(),
        conversions=conversions,
        conversions_per_element=conversions / elements if elements else None,
        conversions_per_byte=conversions / loaded_bytes if loaded_bytes else None,
        local_share=float(runs @ model.is_local / runs.sum()),
        bank_ways=_ratio(total["passes"], total["least_passes"], model.is_shared),
        worst_bank_ways=max(float(ways.max()), 1),
        scatter=_ratio(total["sectors"], total["least_sectors"], model.is_global),
        lines_per_access=_ratio(total["passes"], runs * (lanes > 0), model.is_global),
        blind_share=_ratio(total["blind"], runs, model.is_global, empty=0),
        waves=model.mean_blocks / work.occupancy.blocks,
    )


def worst(model: TimeModel, weights: np.ndarray) -> str:
    """Names the instruction that weighs most, such as "LDS.64 at tile.cu:12".

    The copies that unrolling made of one line's instruction are weighed together.
    """
    keys = [(step.instruction.name, step.instruction.place) for step in model.work.steps]
    sums = collections.defaultdict[tuple[str, str | None], float](float)
    for key, weight in zip(keys, weights, strict=True):
        sums[key] += weight
    index = max(range(len(keys)), key=lambda index: (sums[keys[index]], weights[index]))
    instruction = model.work.steps[index].instruction
    address = model.work.shared_addresses.get(index, -1) % _SHARED_WINDOW_BYTES
    buffers = [name for name, span in model.subject.shared_buffers.items() if address in span]
    where = f" at {instruction.place}" if instruction.place else ""
    return instruction.name + (f" on `{'` or `'.join(buffers)}`" if buffers else where)


def _elements_loaded(model: TimeModel, loads: np.ndarray) -> float | None:
    """SASS does not say how large an element is. An argument's type may."""
    work = model.work
    if model.subject.arguments is None or model.arriving_bytes:
        return None
    loaded = work.total["lanes"] * model.width_bytes * loads
    elements = 0.0
    for region in work.regions:
        if memory := model.subject.memory(region.parameter):
            elements += loaded[region.instructions].sum() / memory.dtype.size_bytes
            loaded[region.instructions] = 0
    return None if loaded.sum() > SECTOR_BYTES + 0.05 * elements else float(elements)


def _hot_code(model: TimeModel) -> HotCode:
    work, runs = model.work, model.work.total["runs"]
    cycles = {pipe: runs * cost for pipe, cost in model.cycles.items()}
    cycles["lsu"] = cycles["lsu"] + model.load_store_cycles()
    heat = np.max(list(cycles.values()), axis=0) + work.total["waited"] / _WAITS_HIDDEN
    owners: list[tuple[int, int] | None] = [None] * len(runs)
    for head, tail in sorted(work.loops, key=lambda loop: loop[0] - loop[1]):
        owners[head : tail + 1] = [(head, tail)] * (tail + 1 - head)
    own = {loop: np.array([owner == loop for owner in owners]) for loop in sorted(work.loops)}
    loop = max(own, key=lambda loop: heat @ own[loop], default=None)
    if loop is None or heat @ own[loop] < _HOT_SHARE * heat.sum():
        inside, passes, own_passes = np.ones(len(runs), bool), runs[0], 1.0
    else:
        inside, passes, own_passes = own[loop], runs[loop[1]], work.path["runs"][loop[1]]
    inside = inside & (runs > 0)

    opcodes, kinds = collections.Counter[str](), collections.Counter[str]()
    widths, places = collections.Counter[int](), collections.Counter[str]()
    for index in np.flatnonzero(inside).tolist():
        step, count = work.steps[index], runs[index] / passes
        opcodes[step.instruction.opcode] += count
        is_idle = not work.total["lanes"][index]  # its guard is never true
        kinds["other" if is_idle else step.cost.kind] += count
        if not is_idle and model.is_load[index]:
            widths[step.cost.width_bytes] += count
        if step.instruction.place:
            places[step.instruction.place] += heat[index]
    pipe = max(PIPE_NAMES, key=lambda pipe: cycles[pipe] @ inside)
    return HotCode(
        is_loop=loop is not None and not inside[0],
        place=max(places, key=places.__getitem__, default=None),
        share=float(heat @ inside / heat.sum()),
        passes=float(own_passes),
        opcodes=dict(opcodes.most_common()),
        kinds=dict(kinds.most_common()),
        load_widths=dict(sorted(widths.items())),
        pipe=pipe,
        pipe_cycles=float(cycles[pipe] @ inside / passes),
    )


def _ratio(above: np.ndarray, below: np.ndarray, chosen: np.ndarray, empty: float = 1) -> float:
    return float(above @ chosen / (below @ chosen)) if (below @ chosen) else empty


def _ratios(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, math.inf)
