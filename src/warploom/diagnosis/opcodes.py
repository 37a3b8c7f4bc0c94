"""What an instruction is for, which pipe runs it, and what it costs there."""

import re
from dataclasses import dataclass, field
from typing import Literal

from warploom.diagnosis.chips import WARP_THREADS, Chip
from warploom.diagnosis.sass import SassInstruction

Kind = Literal[
    "global", "local", "shared", "bulk copy", "tensor", "conversion", "float", "special",
    "integer", "other",
]  # fmt: skip

PIPE_NAMES = {
    "issue": "instruction issue",
    "fma": "the float32 pipe",
    "half": "the float16 and integer-multiply pipe",
    "alu": "the integer and logic pipe",
    "xu": "the special-function pipe",
    "fp64": "the float64 pipe",
    "tensor": "the tensor pipe",
    "lsu": "the load-store pipe",
}

# Cycles until a result arrives. That of global memory is for a miss in L2.
GLOBAL_LATENCY, CACHED_LATENCY = 700, 200
_LATENCIES = {"global": GLOBAL_LATENCY, "local": 35, "shared": 30}
_USUAL_LATENCY = 20

_SPACES: dict[str, Kind] = {
    **dict.fromkeys(("LDG", "STG", "LD", "ST", "LDGSTS", "ATOM", "ATOMG", "RED", "REDG"), "global"),
    **dict.fromkeys(("LDS", "STS", "LDSM", "STSM", "ATOMS", "STAS"), "shared"),
    **dict.fromkeys(("LDL", "STL"), "local"),
}
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "F64": 8, "U64": 8, "S64": 8, "128": 16}
_BULK = ("UTMALDG", "UTMASTG", "UTMAREDG", "UBLKCP", "UBLKRED")
_FLOAT_PIPES = {"F": "fma", "H": "half", "D": "fp64"}
_ALU_FLOAT = ("FMNMX", "FSETP", "FSET", "FSEL", "FCHK", "HMNMX2", "HSETP2", "HSET2")
_ALU_INTEGER = (
    *("IADD3", "LOP3", "SHF", "LEA", "ISETP", "SEL", "PRMT", "MOV", "IMNMX", "VIMNMX", "IABS"),
    *("VIADDMNMX", "PLOP3", "SGXT", "BMSK", "P2R", "R2P", "CS2R"),
)
_TENSOR_SHAPES = {"884": (8, 8, 4), "8816": (8, 8, 16)}
_FLOAT64_TENSOR_SLOWDOWN = 16


@dataclass(frozen=True, slots=True)
class Cost:
    """One warp's execution of an instruction. `cycles` are an SM's, by pipe, and leave out issue.

    What a memory access costs the load-store pipe depends on its addresses, and is not here.
    """

    kind: Kind
    cycles: dict[str, float] = field(default_factory=dict)
    flops: int = 0
    width_bytes: int = 0  # that one thread moves

    @property
    def latency(self) -> int:
        return _LATENCIES.get(self.kind, _USUAL_LATENCY)


def cost_of(instruction: SassInstruction, chip: Chip) -> Cost:
    opcode = instruction.opcode

    def on(kind: Kind, pipe: str, passes: float = 1, flops: int = 0) -> Cost:
        cycles = {pipe: passes * WARP_THREADS / chip.lanes[pipe]}
        if pipe == "half":  # which is one half of the float32 pipe
            cycles["fma"] = WARP_THREADS / chip.lanes["fma"]
        return Cost(kind, cycles, flops * WARP_THREADS)

    if opcode in _SPACES:
        return Cost(_SPACES[opcode], width_bytes=width_bytes(instruction))
    if opcode in _BULK:
        return Cost("bulk copy")
    if opcode.endswith("MMA"):
        return _tensor_cost(instruction, chip)
    if opcode in ("F2F", "F2I", "I2F", "FRND"):
        return on("conversion", "xu")
    if opcode in ("F2FP", "I2FP", "I2I", "I2IP", "F2IP"):
        return on("conversion", "alu")
    if opcode == "HADD2" and instruction.has("F32"):
        return on("conversion", "half")
    if opcode == "HFMA2" and instruction.operands[1:3] == ("-RZ", "RZ"):
        return on("integer", "fma")  # the compiler's way to set a register from an idle pipe
    if found := re.fullmatch(r"([FHD])(FMA|ADD|MUL)(2?)(32I)?", opcode):
        flops = (2 if found[2] == "FMA" else 1) * (2 if found[3] else 1)
        return on("float", "fma" if instruction.has("MMA") else _FLOAT_PIPES[found[1]], 1, flops)
    if opcode == "DSETP":
        return on("float", "fp64")
    if opcode in _ALU_FLOAT:
        return on("float", "alu")
    if opcode in ("MUFU", "POPC", "FLO", "BREV"):
        return on("special", "xu")
    if opcode in ("IMAD", "IDP", "VIADD"):
        return on("integer", "half", 2 if instruction.has("WIDE", "HI") else 1)
    if opcode in _ALU_INTEGER:
        return on("integer", "alu")
    if opcode == "SHFL":
        return Cost("other", {"lsu": 1})
    return Cost("integer" if opcode[1:] in (*_ALU_INTEGER, "IMAD") else "other")


def width_bytes(instruction: SassInstruction) -> int:
    """What one thread moves in a memory access."""
    if instruction.opcode in ("LDSM", "STSM"):
        return 16 if instruction.has("4") else 8 if instruction.has("2") else 4
    return next((_WIDTHS[word] for word in instruction.modifiers if word in _WIDTHS), 4)


def writes_memory(instruction: SassInstruction) -> bool:
    return not instruction.opcode.startswith("LD")


def is_atomic(instruction: SassInstruction) -> bool:
    return instruction.opcode in _SPACES and instruction.opcode.startswith(("ATOM", "RED"))


def _tensor_cost(instruction: SassInstruction, chip: Chip) -> Cost:
    opcode = instruction.opcode
    spelled = next((word for word in instruction.modifiers if word[0].isdigit()), "16816")
    if "x" in spelled:
        rows, columns, depth = map(int, spelled.split("x"))
    else:
        rows, columns, depth = _TENSOR_SHAPES.get(spelled) or (16, 8, int(spelled[3:]))
    of_warpgroup = opcode.endswith("GMMA")
    flops = 2 * rows * columns * depth // (4 if of_warpgroup else 1)
    rate = chip.tensor_flops * (2.0 if opcode[0] in "QI" else 8.0 if opcode[0] == "B" else 1.0)
    rate /= 2 if instruction.has("TF32") else _FLOAT64_TENSOR_SLOWDOWN if opcode[0] == "D" else 1
    rate *= 2 if instruction.has("SP") else 1
    rate *= 1 if of_warpgroup or opcode[0] == "D" else chip.mma_share
    return Cost("tensor", {"tensor": flops / rate}, flops)
