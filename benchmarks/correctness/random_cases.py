"""Random calls of every operator, type, layout and epilogue, and their check against float64.

Compiling costs a hundred times what checking does, so cases come in batches that share their
kernels: within a batch, only the rows (or images), the scalars and the data differ.
"""

import dataclasses
import math
import random
import warnings
from dataclasses import dataclass

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, e4m3, e5m2, f16, f32
from warploom.library import ACTIVATIONS, Problem, spell
from warploom.library.problem import SMOOTH_ACTIVATIONS
from warploom.library.reference import reference
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import TRAINING_PASSES, Matmul
from warploom.tuning.calls import public_call
from warploom.tuning.operands import rotating_operands
from warploom.tuning.timing import wait_for_device

BATCH = 8
# Each is both traced into the kernel and applied to the float64 reference.
EPILOGUES = {"2x-1": lambda x: 2 * x - 1, "x*x+x": lambda x: x * x + x}
CANARY = 0x5A


@dataclass(frozen=True)
class Case:
    problem: Problem
    seed: int
    alpha: float = 1.0
    beta: float = 1.0
    epilogue: str | None = None
    broadcast: str | None = None  # the operand that every matrix of the batch shares

    def __str__(self) -> str:
        extras = [
            f"{field.name}={value}"
            for field in dataclasses.fields(self)[1:]
            if (value := getattr(self, field.name)) != field.default
        ]
        return " ".join([spell(self.problem), *extras])


def draw_batch(seed: int, number: int, largest: int) -> list[Case]:
    """No size is much over `largest`. A batch depends on no other, so it can be run again alone."""
    draw = Draw(f"{seed} {number}")
    (make,) = draw.choices([draw.matmul, draw.conv2d, draw.dot], [12, 5, 3])
    first = make(largest)
    fused = not isinstance(first, Dot) and first.activation != "swiglu"
    fused &= not getattr(first, "training", None)
    epilogue = draw.choice(list(EPILOGUES)) if fused and draw.chance(0.1) else None
    batched = isinstance(first, Matmul) and first.batch > 1
    broadcast = draw.choice([None, "a", "b"]) if batched else None
    scaled = isinstance(first, Matmul) and draw.chance(0.3)
    return [
        Case(
            problem,
            draw.getrandbits(31),
            *((round(draw.uniform(-2, 2), 2) or 0.5 for _ in "ab") if scaled else (1.0, 1.0)),
            epilogue,
            broadcast,
        )
        for problem in _neighbours(first)
    ]


def _neighbours(first: Problem) -> list[Problem]:
    """The problem at `BATCH` consecutive counts of rows or images."""
    name = "batch" if isinstance(first, Conv2d) else "m"
    return [dataclasses.replace(first, **{name: getattr(first, name) + i}) for i in range(BATCH)]


class Draw(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, largest: int, unit: int = 1) -> int:
        """A multiple of `unit`; log-uniform, but for a lean towards sizes that fill a tile."""
        return unit * math.ceil(
            math.pow(largest, self.random() ** 0.5) * self.random() ** 0.3 / unit
        )

    def types(self) -> tuple[DType, DType]:
        (a,) = self.choices([bf16, f16, f32, e4m3, e5m2], [6, 4, 3, 4, 1])
        return a, self.choice([a, e4m3, e5m2]) if a.is_fp8 else a

    def output(self, inputs: DType) -> DType:
        usual = bf16 if inputs.is_fp8 else inputs
        return self.choices([usual, f32, bf16, f16, e4m3, e5m2], [20, 5, 1, 1, 1, 1])[0]

    def matmul(self, largest: int) -> Matmul:
        (a, b), unit = self.types(), self.choice([1, 16, 16, 64])
        activation = self.choice([*ACTIVATIONS, "swiglu"]) if self.chance(0.35) else None
        scales = ["none", "none"]
        if a.is_fp8 or self.chance(0.1):
            scales = self.choices(["none", "tensor", "row"], k=2)
        if a.is_fp8 and self.chance(0.25):
            scales = ["block", "block"]
        problem = Matmul(
            m=self.size(largest),
            n=self.size(largest // 2, unit) * (2 if activation == "swiglu" else 1),
            k=self.size(largest, unit),
            batch=self.randint(2, 5) if self.chance(0.2) else 1,
            a=a,
            b=b,
            out=self.output(a),
            trans_a=self.chance(0.25),
            trans_b=self.chance(0.6),
            bias=self.chance(0.35),
            activation=activation,
            residual=activation != "swiglu" and self.chance(0.2),
            scale_a=scales[0],
            scale_b=scales[1],
            fast_accumulate=a.is_fp8 and self.chance(0.3),
        )
        trainable = activation in SMOOTH_ACTIVATIONS and not (
            problem.residual or problem.out.is_fp8
        )
        training = self.choice([None, *TRAINING_PASSES]) if trainable else None
        unaligned = self.misaligned(problem, "abd")
        return dataclasses.replace(problem, unaligned=unaligned, training=training)

    def conv2d(self, largest: int) -> Conv2d:
        def pair(*values: int) -> tuple[int, int]:
            first = self.choice(values)
            return first, first if self.chance(0.75) else self.choice(values)

        dtype, unit = self.choice([bf16, bf16, f16, f32]), self.choice([1, 8, 8, 32])
        groups = self.choices([1, self.randint(2, 4), self.size(largest // 8, unit)], [7, 1, 2])[0]
        inputs, outputs = (self.size(max(8, largest // 8 // groups), unit) for _ in "io")
        if groups > 4:
            inputs, outputs = 1, self.choice([1, 1, 1, 2])
        taps, dilation = pair(1, 1, 1, 2, 3, 3, 3, 4, 5, 7), pair(1, 1, 1, 1, 2, 3)
        reach = [step * (extent - 1) for step, extent in zip(dilation, taps, strict=True)]
        stride, padding, extra = pair(1, 1, 1, 2, 2, 3, 9), pair(0, 1, 1, 2, 3), (0, 0)
        if self.chance(0.25):  # padding="same"
            stride, (padding, extra) = (1, 1), zip(*(divmod(r, 2) for r in reach), strict=True)
        size = (r + self.size(math.isqrt(largest)) for r in reach)
        return Conv2d(
            *(self.randint(1, 2), tuple(size), groups * inputs, groups * outputs),
            *(taps, stride, padding, dilation, groups, dtype),
            out=self.choice([dtype, dtype, dtype, f32]),
            channels_last=self.chance(0.75),
            bias=self.chance(0.5),
            activation=self.choice(ACTIVATIONS) if self.chance(0.4) else None,
            residual=self.chance(0.15),
            extra_padding=extra,
        )

    def dot(self, largest: int) -> Dot:
        (a, b), rows = self.types(), self.size(largest)
        length = self.size(max(largest, largest * largest // (rows + BATCH)), self.choice([1, 16]))
        out = f32 if self.chance(0.7) else self.choice([bf16, f16])
        scales = self.choices(["none", "tensor", "row"], [3, 1, 1], k=2)
        problem = Dot(rows, length, a, b, out, *scales)
        return dataclasses.replace(problem, unaligned=self.misaligned(problem, "ab"))

    def misaligned(self, problem: Matmul | Dot, names: str) -> str:
        """Mostly packed storage's alignment; otherwise rows are padded, or addresses shifted."""
        if self.chance(0.75):
            return problem.unaligned
        return "".join(name for name in names if self.chance(0.3))


@dataclass(frozen=True)
class Checker:
    """On "cpu", the operators run in the simulator."""

    device: str

    def check_batch(self, cases: list[Case]) -> list[str]:
        """What went wrong, one line for each case that failed."""
        return [f"{case}: {fault}" for case in cases if (fault := self.check(case))]

    def check(self, case: Case) -> str | None:
        import torch

        problem = case.problem
        (operands,) = rotating_operands(problem, self.device, cover_bytes=0, seed=case.seed)
        for name in {case.broadcast, f"scale_{case.broadcast}"} & set(operands):
            operands[name] = operands[name][:1].expand_as(operands[name])
        options = {"epilogue": EPILOGUES[case.epilogue]} if case.epilogue else {}
        if isinstance(problem, Matmul):
            options |= {"alpha": case.alpha} | ({"beta": case.beta} if problem.residual else {})
        expected, out = reference(problem, operands, **options), operands["d"]
        storage = torch.empty(0, dtype=torch.uint8, device=self.device).set_(out.untyped_storage())
        storage.fill_(CANARY)

        def run() -> None:
            with warnings.catch_warnings(action="ignore"):  # of speed, which is not the question
                public_call(problem, operands, **options)()
            if out.is_cuda:
                wait_for_device(10)

        try:
            fault = expected.check(run, operands).fault
        except Error as error:
            if out.is_cuda:
                torch.cuda.synchronize()  # raises if the context is spoilt, which ends the process
            return f"refused: {error}"
        out[..., None].view(torch.uint8).fill_(CANARY)
        if not fault and (stray := int((storage != CANARY).sum())):
            return f"{stray} bytes outside the output were written"
        return fault
