"""What one SM holds and how fast its pipes run, and from that a launch's occupancy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from warploom.errors import TargetError
from warploom.library import GPUS, Gpu

WARP_THREADS = 32
_SCHEDULERS = 4
_REGISTERS = 65536
_REGISTER_GRAIN = 8
_SHARED_GRAIN_BYTES = 128
_RESERVED_SHARED_BYTES = 1024  # the system's share, in each block


@dataclass(frozen=True, slots=True)
class Chip:
    """`lanes` is how many threads' instructions each pipe of an SM takes in a cycle."""

    warps: int
    blocks: int
    shared_bytes: int
    l1_bytes: int  # with shared memory, which is carved from it
    mhz: float
    tensor_flops: int  # a cycle, with 16-bit operands
    lanes: Mapping[str, int]
    mma_share: float = 1.0  # of the tensor rate, for mma.sync
    counts_reserved: bool = False  # whether a cubin's shared section includes the system's share


def _lanes(fma: int, fp64: int, half: int) -> dict[str, int]:
    return {"issue": 128, "fma": fma, "half": half, "alu": 64, "xu": 16, "fp64": fp64}


_CHIPS = {
    (8, 0): Chip(64, 32, 164 << 10, 192 << 10, 1410, 2048, _lanes(64, 32, 128)),
    (8, 6): Chip(48, 16, 100 << 10, 128 << 10, 1700, 1024, _lanes(128, 2, 64)),
    (8, 7): Chip(48, 16, 164 << 10, 192 << 10, 1300, 2048, _lanes(128, 2, 64)),
    (8, 9): Chip(48, 24, 100 << 10, 128 << 10, 2520, 1024, _lanes(128, 2, 64)),
    (9, 0): Chip(64, 32, 228 << 10, 256 << 10, 1980, 4096, _lanes(128, 64, 64), 0.66, True),
}


@dataclass(frozen=True, slots=True)
class Ceilings:
    """A card's ceilings. `measured` names those that were measured just now."""

    gpu: Gpu
    mhz: float
    launch_us: float = 1.0
    measured: tuple[str, ...] = ()

    @staticmethod
    def typical(gpu: Gpu) -> "Ceilings":
        return Ceilings(gpu, chip_for(gpu.capability).mhz)

    @property
    def chip(self) -> Chip:
        return chip_for(self.gpu.capability)


@dataclass(frozen=True, slots=True)
class Occupancy:
    """How many blocks an SM can hold, and which of its resources allows no more."""

    blocks: int
    block_warps: int
    limit: str


def capability_of(chip: str) -> tuple[int, int]:
    return divmod(int(chip.removeprefix("sm_").rstrip("af")), 10)


def is_known(gpu: Gpu) -> bool:
    return gpu.capability in _CHIPS


def chip_for(capability: tuple[int, int]) -> Chip:
    if capability not in _CHIPS:
        known = ", ".join(f"sm_{major}{minor}" for major, minor in _CHIPS)
        raise TargetError(f"explain knows {known}, and not sm_{capability[0]}{capability[1]}.")
    return _CHIPS[capability]


def usual_card(chip: str) -> Gpu:
    """The known card that runs code for `chip`, of the same generation if there is none."""
    capability = capability_of(chip)
    chip_for(capability)
    kin = [gpu for gpu in GPUS.values() if gpu.capability[0] == capability[0]]
    return min((gpu for gpu in kin if gpu.capability >= capability), key=lambda gpu: gpu.capability)


def reserved_shared_bytes(compiled_for: str) -> int:
    """Where a kernel's own shared memory starts, in its addresses and in its cubin's section."""
    return _RESERVED_SHARED_BYTES * chip_for(capability_of(compiled_for)).counts_reserved


def occupancy(chip: Chip, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    """As the driver works it out. `blocks` is 0 if not even one fits."""
    warps = math.ceil(threads / WARP_THREADS)
    warp_registers = WARP_THREADS * _rounded(max(registers, 1), _REGISTER_GRAIN)
    block_bytes = _rounded(shared_bytes + _RESERVED_SHARED_BYTES, _SHARED_GRAIN_BYTES)
    allowed = {
        "threads": chip.warps // warps,
        "the number of blocks": chip.blocks,
        "registers": _REGISTERS // _SCHEDULERS // warp_registers * _SCHEDULERS // warps,
        "shared memory": chip.shared_bytes // block_bytes,
    }
    limit = min(allowed, key=allowed.__getitem__)
    return Occupancy(allowed[limit], warps, limit)


def _rounded(number: int, grain: int) -> int:
    return -(-number // grain) * grain
