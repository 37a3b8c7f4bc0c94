"""A user's kernels and arguments as plain data, and their runner in the child that owns the GPU."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from warploom import runtime
from warploom.errors import Error
from warploom.ir import DType
from warploom.library import Config, Gpu
from warploom.library.reference import Array
from warploom.lower.launch import Launch, Parameter, bind
from warploom.tuning import timing
from warploom.tuning.library import Library
from warploom.tuning.results import Method
from warploom.tuning.runner import MOST_SETS, SPAN_US

_ALIGNMENT_BYTES = 256
# Sums in another order differ by more than float32's last place.
_LEAST_TOLERANCE = 1e-4


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    """A copy of an array that keeps its strides and alignment. `offset` counts elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    memory: np.ndarray

    @staticmethod
    def of(array: runtime.Array) -> "Snapshot":
        if min(array.strides, default=0) < 0:
            raise Error(f"`{array.name}` has a negative stride. Tune on a copy.")
        low, high = array.span()
        skipped = low % _ALIGNMENT_BYTES
        memory = np.zeros(skipped + max(high - low, array.dtype.size_bytes), np.uint8)
        offset = skipped // array.dtype.size_bytes
        snapshot = Snapshot(array.dtype, array.shape, array.strides, offset, memory)
        if array.device is None:
            snapshot._view(memory)[...] = array.numpy()
        elif high > low:
            with runtime.on_device(array.device):
                runtime.driver.call("cuCtxSynchronize")
                runtime.driver.call("cuMemcpyDtoH", memory[skipped:].ctypes.data, low, high - low)
        return snapshot

    def on_host(self) -> np.ndarray:
        room = np.empty(self.memory.size + _ALIGNMENT_BYTES, np.uint8)
        memory = room[-room.ctypes.data % _ALIGNMENT_BYTES :][: self.memory.size]
        memory[...] = self.memory
        return self._view(memory)

    def tensor_on(self, memory: Array) -> Array:
        """The array within a PyTorch copy of `self.memory`."""
        import torch

        return memory.view(getattr(torch, self.dtype.long_name)).as_strided(
            self.shape, self.strides, self.offset
        )

    def _view(self, memory: np.ndarray) -> np.ndarray:
        size = self.dtype.size_bytes
        strides = [step * size for step in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, memory, self.offset * size, strides)


@dataclass(frozen=True, slots=True)
class KernelCall:
    """The arguments of a kernel, and what it should leave in those that it writes."""

    arguments: tuple[Any, ...]
    expected: Mapping[str, Snapshot]
    tolerance: float | None
    device: int

    @staticmethod
    def of(
        arguments: Sequence[Any], expected: Mapping[str, Any], tolerance: float | None
    ) -> "KernelCall":
        if not isinstance(expected, Mapping):
            raise Error('expected names each array that the kernel writes, as in {"c": a @ b}.')
        arrays = {
            place: runtime.describe(value, f"argument {place + 1}")
            for place, value in enumerate(arguments)
            if not isinstance(value, numbers.Number | np.generic)
        }
        device = runtime.locate(arrays.values()).device if arrays else None
        return KernelCall(
            tuple(Snapshot.of(arrays[i]) if i in arrays else v for i, v in enumerate(arguments)),
            {name: Snapshot.of(runtime.describe(v, name)) for name, v in expected.items()},
            tolerance,
            device or 0,
        )

    def check_against(self, launch: Launch) -> None:
        """Refuses what is the caller's mistake, and no candidate's."""
        if len(self.arguments) != len(launch.parameters):
            bind(launch, self.arguments)  # which refuses them
        pairs = zip(launch.parameters, self.arguments, strict=True)
        written = {p.name: getattr(given, "shape", None) for p, given in pairs if p.written}
        stated = {name: snapshot.shape for name, snapshot in self.expected.items()}
        if stated and stated != written:
            raise Error(
                f"expected must hold the arrays that `{launch.entry}` writes, by name and with "
                f"their shapes: {written}, and it holds {stated}."
            )


@dataclass(slots=True)
class CustomProblem:
    """What stands for the problem: the call, and the parts of each candidate's `Kernel`."""

    call: KernelCall
    kernels: dict[Config, tuple[Any, ...]] = field(default_factory=dict)

    def add(self, kernels: Mapping[Config, runtime.Kernel]) -> None:
        self.kernels |= {c: (k.target, k.launch, k.cuda, k.binary) for c, k in kernels.items()}

    def expect(self, outputs: Mapping[str, Snapshot]) -> None:
        self.call = dataclasses.replace(self.call, expected=outputs)


class KernelLibrary(Library):
    def open(self, problem: Any, gpu: Gpu, method: Method, estimate_us: float) -> "KernelRunner":
        return KernelRunner(problem, gpu)


class KernelRunner:
    def __init__(self, work: CustomProblem, gpu: Gpu, device: str = "cuda") -> None:
        import torch

        def upload(snapshot: Snapshot) -> Array:
            return torch.from_numpy(snapshot.memory).to(device, copy=True)

        self._work, given = work, work.call.arguments
        self._fresh = {i: upload(a) for i, a in enumerate(given) if isinstance(a, Snapshot)}
        size_bytes = sum(memory.numel() for memory in self._fresh.values())
        count = min(MOST_SETS, -(-2 * gpu.l2_bytes // max(size_bytes, 1)))
        self._memories = [{i: m.clone() for i, m in self._fresh.items()} for _ in range(count)]
        self._sets = [
            [a.tensor_on(memories[i]) if i in memories else a for i, a in enumerate(given)]
            for memories in self._memories
        ]
        self._expected = {
            name: wanted.tensor_on(upload(wanted)).double()
            for name, wanted in work.call.expected.items()
        }

    def outputs(self, config: Config) -> dict[str, Snapshot]:
        return {p.name: Snapshot.of(runtime.describe(out)) for p, out in self._run(config)}

    def check(self, config: Config, lap: timing.Lap | None) -> str | None:
        # A lap may update its arrays many times over, so even a winner is judged on one call.
        tolerance = self._work.call.tolerance
        faults = (
            mismatch(parameter, out.double(), self._expected[parameter.name], tolerance)
            for parameter, out in self._run(config)
        )
        return next(filter(None, faults), None)

    def lap(self, config: Config, spacing: timing.Spacing) -> timing.Lap:
        kernel = self._kernel(config)
        calls = [functools.partial(kernel, *arguments) for arguments in self._sets]
        clock = functools.partial(timing.graph_clock, spacing=spacing)
        return timing.prepare(calls, span_us=SPAN_US, clock=clock)

    def vendors(self) -> Mapping[str, timing.Lap]:
        return {}

    def _run(self, config: Config) -> list[tuple[Parameter, Array]]:
        """What one call on the user's own data writes."""
        kernel = self._kernel(config)
        for place, memory in self._memories[0].items():
            memory.copy_(self._fresh[place])
        kernel(*self._sets[0])
        pairs = zip(kernel.launch.parameters, self._sets[0], strict=True)
        return [(parameter, array) for parameter, array in pairs if parameter.written]

    def _kernel(self, config: Config) -> runtime.Kernel:
        target, launch, cuda, binary = self._work.kernels[config]
        return runtime.Kernel(target, launch, cuda, binary, _never_lowered)


def mismatch(
    parameter: Parameter, found: Array, right: Array, tolerance: float | None
) -> str | None:
    """How two float64 arrays, both NumPy's or both PyTorch's, differ beyond the tolerance."""
    dtype = parameter.dtype
    if tolerance is None:
        roundoff = float(ml_dtypes.finfo(dtype.numpy).eps) if dtype.is_float else 0.0
        tolerance = roundoff and max(2 * roundoff, _LEAST_TOLERANCE)
    finite = abs(right) < math.inf
    sizes = abs(right[finite])
    typical = float(sizes.mean()) if len(sizes) else 0.0
    with np.errstate(invalid="ignore"):
        near = finite & (abs(found - right) <= tolerance * (abs(right) + typical))
    wrong = ~(near | (found == right) | ((found != found) & (right != right)))
    if not wrong.any():
        return None
    return (
        f"{int(wrong.sum())} of {math.prod(wrong.shape)} elements of `{parameter.name}` are wrong. "
        f"The first is {float(found[wrong][0]):.7g}, and should be {float(right[wrong][0]):.7g}."
    )


def _never_lowered() -> Any:
    raise AssertionError("the child only launches kernels")
