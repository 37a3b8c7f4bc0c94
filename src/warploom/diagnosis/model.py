"""An estimate of a launch's time, and of what it would be with some of its faults mended.

Each resource sets a floor: memory, L2, each pipe of the busiest SM, and the time that warps stand
waiting with too few others to fill the gap. The estimate is a smooth maximum of the floors, since
two that are close slow each other, plus the cost of a launch.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from warploom.diagnosis.accesses import LINE_BYTES, SECTOR_BYTES
from warploom.diagnosis.chips import WARP_THREADS, Ceilings
from warploom.diagnosis.opcodes import (
    CACHED_LATENCY,
    GLOBAL_LATENCY,
    PIPE_NAMES,
    is_atomic,
    writes_memory,
)
from warploom.diagnosis.subject import Subject
from warploom.diagnosis.work import LaunchCounts

FAULTS = (
    "spills", "bank conflicts", "uncoalesced access", "conversion", "narrow loads", "ragged wave",
    "occupancy", "contended atomics",
)  # fmt: skip
WIDEST_BYTES = 16

_SHARPNESS = 4  # of the smooth maximum: two equal floors give 1.19 times either
_LINK_BYTES = 64  # a cycle, between one SM and L2
_L2_READ_BYTES, _L2_STORE_BYTES = 36, 21  # a cycle for each SM, when all ask at once
_KEPT_IN_L1 = 0.25  # an array up to this share of L1 stays there from one block to the next
_MISS_CYCLES, _MISSED_LINE_CYCLES = 1.3, 1  # more, for a load that misses in L1 and each line
_STRAY_STORE_CYCLES = 3  # more, for each line past those that a store's bytes would fill
_ATOMIC_LINE_CYCLES = 4.9  # between two warps' atomics on one line
_ATOMIC_FLOAT_CYCLES, _ATOMIC_INTEGER_CYCLES = 3.5, 1.5  # between two lanes' on one address
_BLOCK_START_CYCLES = 300  # from the end of one block to the start of the next in its place
_STRAGGLER_CYCLES = 100  # that a block's slowest load adds, for each doubling of its warps
_DISPATCH_CYCLES = 1.2  # between one block of the grid and the next


@dataclass(frozen=True, slots=True)
class Estimate:
    """`floors` are microseconds: of "memory", "l2", "atomics", "latency", "dispatch", each pipe."""

    floors: Mapping[str, float]
    launch_us: float

    @property
    def work_us(self) -> float:
        # An SM's pipes run side by side, and issue is counted as one of them.
        pipes = max(us for name, us in self.floors.items() if name in PIPE_NAMES)
        memory = max(self.floors["memory"], self.floors["l2"], self.floors["atomics"])
        waits = max(self.floors["latency"], self.floors["dispatch"])
        return sum(us**_SHARPNESS for us in (pipes, memory, waits)) ** (1 / _SHARPNESS)

    @property
    def us(self) -> float:
        return self.launch_us + self.work_us

    @property
    def limit(self) -> str:
        return max(self.floors, key=self.floors.__getitem__)


class TimeModel:
    def __init__(self, subject: Subject, work: LaunchCounts, limits: Ceilings) -> None:
        self.subject, self.work, self.limits = subject, work, limits
        self.is_global, self.is_shared, self.is_local, self.converts = map(
            work.of_kind, ("global", "shared", "local", "conversion")
        )
        self.writes = work.each(lambda step: writes_memory(step.instruction)).astype(bool)
        self.is_atomic = work.each(lambda step: is_atomic(step.instruction)).astype(bool)
        self.width_bytes = work.each(lambda step: step.cost.width_bytes)
        self.cycles = {
            pipe: work.each(lambda step, pipe=pipe: step.cost.cycles.get(pipe, 0))  # type: ignore[misc]
            for pipe in PIPE_NAMES
        }
        self.cycles["issue"] += WARP_THREADS / limits.chip.lanes["issue"]
        self.stalls = work.each(lambda step: step.instruction.stall)
        self.flops = work.each(lambda step: step.cost.flops)
        runs = work.total["runs"]
        self.has_wgmma = any(step.instruction.opcode.endswith("GMMA") for step in work.steps)
        self.is_asynchronous = self.has_wgmma or bool(runs[work.of_kind("bulk copy")].any())
        expects = work.each(lambda step: step.expected_bytes is not None)
        self.arriving_bytes = SECTOR_BYTES * float(work.total["sectors"] @ expects)
        self.is_load = self.is_global & ~self.writes
        asked = SECTOR_BYTES * float(work.total["sectors"] @ self.is_load)
        loaded = self.moved_bytes()[0] - (subject.bulk_bytes or (0, 0))[0]
        self.reread_bytes = self._reread_bytes()
        # The shares of the loads that no cache holds, and that L1 does not.
        self._missing = min(loaded / asked, 1) if asked else 1
        self._missing_l1 = min((loaded + self.reread_bytes) / asked, 1) if asked else 1

        self.mean_blocks = work.blocks / limits.gpu.sms
        self.busiest_blocks = max(math.ceil(self.mean_blocks), work.skew)
        self.resident_blocks = min(work.occupancy.blocks, math.ceil(self.mean_blocks))
        self.resident_warps = self.resident_blocks * work.occupancy.block_warps

    def moved_bytes(self, column: str = "sectors") -> tuple[float, float]:
        """Read from and written to memory, if what is touched twice is found in a cache."""
        total = self.work.total
        touched = SECTOR_BYTES * total[column] * self.is_global
        # Memory is read two sectors at a time, so a lone one brings its neighbour.
        lone = (total[column] > 1.5 * total["least_sectors"]) & (
            total[column] <= 2 * total["passes"]
        )
        touched *= 1 + lone * self.is_load
        unplaced = self.is_global.copy()
        moved = list(map(float, self.subject.bulk_bytes or (0, 0)))
        for region in self.work.regions:
            unplaced[region.instructions] = False
            moved[region.written] += min(
                touched[region.instructions].sum(), region.end - region.start
            )
        for written in (False, True):
            moved[written] += touched[unplaced & (self.writes == written)].sum()
        return float(moved[0]), float(moved[1])

    def _reread_bytes(self, column: str = "sectors") -> float:
        """What comes from L2 more than once, because several blocks load it."""
        work, again = self.work, 0.0
        for region, block_bytes in zip(work.regions, work.footprints, strict=True):
            size = region.end - region.start
            if not region.written and size > _KEPT_IN_L1 * self.limits.chip.l1_bytes:
                touched = SECTOR_BYTES * work.total[column][region.instructions].sum()
                again += max(min(block_bytes * work.blocks, touched) - size, 0)
        return again

    def atomic_cycles(self) -> np.ndarray:
        """How long each instruction's atomics queue in L2, if they spread evenly over its range."""
        total, cycles = self.work.total, np.zeros(len(self.stalls))
        for region in self.work.regions:
            size = region.end - region.start
            for index in filter(self.is_atomic.__getitem__, region.instructions):
                modifiers = self.work.steps[index].instruction.modifiers
                is_float = any(word.startswith(("F", "BF")) for word in modifiers)
                each = _ATOMIC_FLOAT_CYCLES if is_float else _ATOMIC_INTEGER_CYCLES
                cycles[index] = max(
                    each * total["lanes"][index] * self.width_bytes[index] / size,
                    _ATOMIC_LINE_CYCLES * total["passes"][index] / math.ceil(size / LINE_BYTES),
                )
        return cycles

    def mean_width_bytes(self) -> float:
        """Of a thread's loads from global memory, or of its stores if it has no loads."""
        lanes = self.work.total["lanes"] * self.is_global
        lanes = lanes * ~self.writes if (lanes * ~self.writes).any() else lanes
        return float(lanes @ self.width_bytes / lanes.sum()) if lanes.any() else WIDEST_BYTES

    def spills_past_l1(self) -> bool:
        held = self.subject.entry.stack_bytes * self.resident_warps * WARP_THREADS
        return held > self.limits.chip.l1_bytes - self.resident_blocks * self.work.shared_bytes

    def estimate(self, mended: Collection[str] = ()) -> Estimate:
        total, gpu, chip, mhz = self.work.total, self.limits.gpu, self.limits.chip, self.limits.mhz
        kept = self.kept(mended)
        runs = total["runs"] * kept
        busy = {pipe: float(runs @ cycles) for pipe, cycles in self.cycles.items()}
        busy["lsu"] += float(self.load_store_cycles(mended).sum())
        blocks = self.mean_blocks if "ragged wave" in mended else self.busiest_blocks
        per_sm = blocks / self.work.blocks / mhz
        floors = {pipe: cycles * per_sm for pipe, cycles in busy.items()}
        # The power cap holds the whole card to a rate below that of its SMs.
        products = busy["tensor"] * chip.tensor_flops * (1 if self.has_wgmma else chip.mma_share)
        floors["tensor"] = max(floors["tensor"], products / gpu.flops_per_us)

        column = "least_sectors" if "uncoalesced access" in mended else "sectors"
        read, written = self.moved_bytes(column)
        floors["memory"] = (read + written) / gpu.bytes_per_us
        through = self.is_local * (self.writes | self.spills_past_l1()) * ("spills" not in mended)
        stored = SECTOR_BYTES * float(total[column] @ (self.is_global & self.writes | through))
        read += self._reread_bytes(column)
        link = max(read, self.arriving_bytes, stored) / _LINK_BYTES * per_sm
        cycles = read / _L2_READ_BYTES + stored / _L2_STORE_BYTES
        floors["l2"] = max(cycles / gpu.sms / mhz, link)

        floors["atomics"] = self.atomic_cycles().sum() / mhz * ("contended atomics" not in mended)
        floors["latency"] = self._waiting_cycles(mended, kept) / mhz
        floors["dispatch"] = self.work.blocks * self._fewer_threads(mended) * _DISPATCH_CYCLES / mhz
        return Estimate({name: float(us) for name, us in floors.items()}, self.limits.launch_us)

    def kept(self, mended: Collection[str]) -> np.ndarray:
        """The share of each instruction's runs that is left."""
        kept = np.ones(len(self.stalls))
        if "narrow loads" in mended:
            kept[self.work.indexing] = self._fewer_threads(mended)
            kept[self.is_global] = self.width_bytes[self.is_global] / WIDEST_BYTES
        if "conversion" in mended:
            kept[self.converts] = 0
        if "spills" in mended:
            kept[self.is_local] = 0
        return kept

    def _fewer_threads(self, mended: Collection[str]) -> float:
        """With wider loads, a kernel that has no loop needs fewer threads."""
        widens = "narrow loads" in mended and not self.work.loops
        return self.mean_width_bytes() / WIDEST_BYTES if widens else 1.0

    def load_store_cycles(self, mended: Collection[str] = ()) -> np.ndarray:
        """What each instruction's accesses cost that pipe, over the whole grid."""
        total, kept = self.work.total, self.kept(mended)
        best = self.is_shared * ("bank conflicts" in mended)
        best |= self.is_global * ("uncoalesced access" in mended)
        passes = np.where(best, total["least_passes"], total["passes"])
        if "narrow loads" in mended:
            filled = total["lanes"] * self.width_bytes / LINE_BYTES
            passes = passes - self.is_global * np.maximum(total["least_passes"] - filled, 0)
        accesses = np.minimum(total["runs"] * kept, passes)
        missed = (_MISS_CYCLES * accesses + _MISSED_LINE_CYCLES * passes) * self._missing_l1
        stray = _STRAY_STORE_CYCLES * np.maximum(passes - total["least_passes"], 0)
        return (passes + np.where(self.writes, stray, missed) * self.is_global) * (kept > 0)

    def _waiting_cycles(self, mended: Collection[str], kept: np.ndarray) -> float:
        """The time of one warp alone on its SM, once for each round of resident blocks."""
        work = self.work
        hit = CACHED_LATENCY / GLOBAL_LATENCY
        waited = work.path["waited"] * np.where(self.is_global, hit + (1 - hit) * self._missing, 1)
        if self.spills_past_l1():
            waited = waited * np.where(self.is_local, CACHED_LATENCY / 35, 1)
        path = float((work.path["runs"] * self.stalls + waited) @ kept)
        loads = bool(work.total["runs"] @ self.is_load) * self._missing
        straggling = _STRAGGLER_CYCLES * math.log2(work.occupancy.block_warps) * loads
        path += (_BLOCK_START_CYCLES + straggling) * self._fewer_threads(mended)

        rounds = max(math.ceil(math.ceil(self.mean_blocks) / self.resident_blocks), work.skew)
        if "ragged wave" in mended:
            rounds = self.mean_blocks / self.resident_blocks
        if "occupancy" in mended and not self.is_asynchronous:
            rounds *= self.resident_warps / self.limits.chip.warps
        # However the work is spread, the first load must come back.
        return max(path * rounds, min(path, GLOBAL_LATENCY + _BLOCK_START_CYCLES))
