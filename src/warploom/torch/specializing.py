"""Tracing, compiling and tuning a user's kernel for each kind of call that it gets."""

import functools
import inspect
import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warploom import dispatch, ir, lang, runtime, sim
from warploom.calls import torch_checks
from warploom.calls.torch_ops import Arguments
from warploom.errors import Error
from warploom.isa.targets import parse_target
from warploom.lang.tracer import KernelFunction
from warploom.library import H100
from warploom.lower import lower
from warploom.lower.launch import Launch
from warploom.runtime import cache
from warploom.schedule import Schedule
from warploom.tuning.custom import tune

_MOST_KINDS = 1024


class Specializations:
    """One kernel's programs. The options are those of `kernel_op`."""

    def __init__(
        self,
        kernel: KernelFunction,
        outputs: Sequence[str],
        dynamic: Mapping[str, Sequence[int]],
        space: Mapping[str, Iterable[Any]],
        schedule: Callable[..., Any] | None,
    ) -> None:
        self._kernel, self._outputs, self._dynamic = kernel, outputs, dynamic
        self._schedule, self._space = schedule, {name: list(v) for name, v in space.items()}
        self._parameters = inspect.signature(kernel.function).parameters
        self._keywords = [n for n, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY]
        for name, values in self._space.items():
            if not values or not (schedule or name in self._keywords):
                raise Error(
                    f"space[{name!r}] must list values for a keyword-only parameter of "
                    f"`{kernel.name}`, or for a parameter of `schedule`."
                )
        self._runs: dict[Hashable, Callable[..., None]] = {}
        self._compile = functools.lru_cache(_MOST_KINDS)(self._build)

    def run(self, given: Arguments) -> None:
        """Runs the kernel on these arguments, outputs included. CPU tensors are simulated."""
        passed = {n: given[n] for n in self._parameters if self._is_passed(n, given.get(n))}
        device = given[self._outputs[0]].device
        types = tuple((name, self._type(name, value)) for name, value in given.items())
        # Sizes that are far apart may want other parameters, though they need no other trace.
        buckets = [size.bit_length() for size in self._dynamic_sizes(given)] if self._space else ()
        key = device, types, *buckets
        if (run := self._runs.get(key)) is None:
            capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if self._space and device.type == "cuda" and not capturing:
                positions = self._tuned(types, buckets, list(passed.values()), device)
            else:
                positions, _ = self._first_point(types, _target(device))
            run = self._compile(types, positions, device)
            if len(self._runs) >= _MOST_KINDS:
                self._runs.clear()
            if not (capturing and self._space):  # nothing can be timed now, so a later call will
                self._runs[key] = run
        run(*passed.values())

    def _is_passed(self, name: str, value: Any) -> bool:
        """Whether an argument is given at each launch, as opposed to compiled in."""
        return name not in self._keywords and not isinstance(value, bool | None)

    def _dynamic_sizes(self, given: Arguments) -> Iterator[int]:
        for name, dimensions in self._dynamic.items():
            if given[name] is not None:
                yield from (given[name].shape[dimension] for dimension in dimensions)

    def _type(self, name: str, value: Any) -> Any:
        """What `trace` is given for an argument."""
        if not self._is_passed(name, value):
            return _Constant(value)
        if not isinstance(value, Tensor):
            declared = self._kernel.annotation(self._parameters[name])
            default = self._parameters[name].default
            return declared or (ir.dtypes.i32 if type(default) is int else ir.dtypes.f32)
        if not torch_checks.is_dense(value):
            raise Error(f"`{name}` is sparse, nested or quantized, which is not supported.")
        shape: list[Any] = list(value.shape)
        for dimension in self._dynamic.get(name, ()):
            if not -value.ndim <= dimension < value.ndim:
                raise Error(f"`dynamic` names dimension {dimension} of `{name}`, of shape {shape}.")
            shape[dimension] = f"{name}_size_{dimension % value.ndim}"
        return value.dtype, tuple(shape), None if value.is_contiguous() else value.stride()

    def _trace(self, types: Sequence[Any], target: str, **point: Any) -> ir.Proc:
        arguments = {name: _traced_as(kind) for name, kind in types}
        own = {name: point.pop(name) for name in self._keywords if name in point}
        proc = self._kernel.trace(**arguments, **own)
        if self._schedule:
            made = self._schedule(Schedule(proc), **point)
            return getattr(made, "proc", made)
        return proc if proc.grid else Schedule(proc).auto(target).proc

    def _point(self, positions: Sequence[int]) -> dict[str, Any]:
        return {n: values[i] for (n, values), i in zip(self._space.items(), positions, strict=True)}

    def _first_point(self, types: Sequence[Any], target: str) -> tuple[tuple[int, ...], str]:
        """The first parameters that the kernel accepts, and the text of its program for those."""
        if not self._space:
            return (), ""
        refusals = []
        for positions in itertools.product(*(range(len(v)) for v in self._space.values())):
            try:
                proc = self._trace(types, target, **self._point(positions))
                self._check_writes(lower(proc, parse_target(target)).launch)
            except Error as error:
                refusals.append(error)
            else:
                return positions, str(proc)
        raise refusals[0]

    def _tuned(
        self, types: Sequence[Any], buckets: Any, arguments: Sequence[Any], device: torch.device
    ) -> tuple[int, ...]:
        """The fastest parameters, which the disk cache remembers for this program and card."""
        target = _target(device)

        def measure() -> bytes:
            def trace(**positions: int) -> ir.Proc:
                return self._trace(types, target, **self._point(list(positions.values())))

            space = {name: range(len(values)) for name, values in self._space.items()}
            winner = tune(trace, *arguments, space=space, target=target).parameters
            return json.dumps(list(winner.values())).encode()

        _, program = self._first_point(types, target)
        card = torch.cuda.get_device_name(device)
        key = "winner", card, program, repr(self._space), repr(buckets)
        return tuple(json.loads(cache.fetch(key, measure)))

    def _build(
        self, types: Sequence[Any], positions: Sequence[int], device: torch.device
    ) -> Callable[..., None]:
        target = _target(device)
        proc = self._trace(types, target, **self._point(positions))
        if device.type == "cpu":
            self._check_writes(lower(proc, parse_target(target)).launch)
            return functools.partial(sim.simulate, proc)
        kernel = runtime.compile(proc, target)
        self._check_writes(kernel.launch)
        return kernel

    def _check_writes(self, launch: Launch) -> None:
        written = [parameter.name for parameter in launch.parameters if parameter.written]
        if sorted(written) != sorted(self._outputs):
            raise Error(
                f"`{self._kernel.name}` writes {written}, and `outputs` names "
                f"{list(self._outputs)}. An operator writes all its outputs and nothing else."
            )


class _Constant:
    """A value to compile in. Unlike the value itself, it tells 1 from 1.0, and 0.0 from -0.0."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


def _traced_as(kind: Any) -> Any:
    if isinstance(kind, tuple):
        dtype, shape, strides = kind
        return lang.tensor(dtype, *shape, strides=strides)
    return kind.value if isinstance(kind, _Constant) else kind


def _target(device: torch.device) -> str:
    if device.type not in ("cuda", "cpu"):
        raise Error(f"a kernel runs on a CUDA device, or in the simulator, and not on {device}.")
    return dispatch.gpu_at(device.index).target if device.type == "cuda" else H100.target
