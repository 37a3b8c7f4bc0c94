"""The backward pass's kernels between its products. A warp takes one row, in order of expert."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.launching import Contiguous, has_dependent_launch, step
from warploom.library.plan import Plan, Step, Strided, vector_length
from warploom.operators.matmul.kernels.canonical import CanonicalForm
from warploom.operators.moe.kernels.routing import Routing
from warploom.tile.epilogue import Epilogue
from warploom.tile.indexing import Divisor
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import VECTOR_BYTES, all_reduce, load_or_zero, move, widen

_WARPS = 4
_IN_FLIGHT = 4  # vectors that a lane loads before it stores any


def gather(source: Strided, routing: Routing, rows: Strided, gpu: Gpu) -> Plan:
    """`rows[i] = source[routing.tokens[i]]`. The rows of `rows` are padded to whole vectors."""
    form, width = CanonicalForm(), rows.strides[0]
    if source.vector_bytes() < VECTOR_BYTES or source.shape[1] < width:
        source = form.copied(source, (source.shape[0], width))
    launch = step(
        _Gather(has_dependent_launch(gpu)),
        source=Contiguous(source),
        routing=routing,
        rows=Contiguous(replace(rows, shape=(rows.shape[0], width))),
    )
    return form.around([launch], gpu)


@dataclass(frozen=True, slots=True)
class _Gather:
    name: ClassVar[str] = "gather_tokens"

    dependent: bool

    def __call__(self, source: Array, routing: Routing, rows: Array) -> None:
        row, length = _own_row(rows, self.dependent), VECTOR_BYTES // rows.dtype.size_bytes
        with lang.when(row < routing.placed):
            token = lang.let(routing.tokens[row], "token")
            for runs in _runs(rows.shape[1], length, _IN_FLIGHT):
                held = lang.alloc(rows.dtype, len(runs), length)
                for n, (exists, columns) in enumerate(runs):
                    load_or_zero(held[n], source[token, columns], exists)
                for n, (exists, columns) in enumerate(runs):
                    with lang.when(exists):
                        move(rows[row, columns], held[n])


def through_activation(
    activation: str,
    argument: Strided,
    hidden: Strided,
    routing: Routing,
    operands: Mapping[str, Strided],
    gpu: Gpu,
) -> Step:
    """`argument` is the activation's, and becomes its gradient. `hidden` is the gradient of the
    activation's result but for the routing weight, and becomes that result times the weight.

    Of the `operands` it reads "experts" and "weights", and writes "dweights".
    """
    inner, epilogue = hidden.shape[1], Epilogue(hidden.dtype, activation)
    return step(
        _ThroughActivation(epilogue, vector_length(hidden, -1, inner), has_dependent_launch(gpu)),
        argument=Contiguous(argument.cut(1, 1 + epilogue.gated)),
        hidden=Contiguous(hidden),
        routing=routing,
        top=Divisor.of(operands["experts"].shape[1]),
        **{name: operands[name] for name in ("experts", "weights", "dweights")},
    )


@dataclass(frozen=True, slots=True)
class _ThroughActivation:
    """`argument` is [row, gate or value, column], and a lane takes runs of `length` columns."""

    name: ClassVar[str] = "expert_activation_gradient"

    epilogue: Epilogue
    length: int
    dependent: bool

    def __call__(
        self,
        argument: Array,
        hidden: Array,
        routing: Routing,
        top: Divisor,
        experts: Array,
        weights: Array,
        dweights: Array,
    ) -> None:
        row, leads = _own_row(hidden, self.dependent), isa.lane_index() == 0
        # An assignment to no expert has no row, so the warp with its number clears its gradient.
        with lang.when(leads & (row < hidden.shape[0])):
            choice = top.divmod(row)
            expert = lang.let(experts[choice], "expert")
            with lang.when((expert < 0) | (expert >= routing.offsets.shape[0])):
                dweights[choice] = 0
        with lang.when(row < routing.placed):
            choice, total = top.divmod(routing.assignments[row]), lang.alloc(f32)
            weight, total[()] = lang.let(lang.cast(weights[choice], f32), "weight"), 0
            lines = [hidden[row], *(argument[row, n] for n in range(1 + self.epilogue.gated))]
            for ((exists, columns),) in _runs(hidden.shape[1], self.length, 1):
                with lang.when(exists):
                    self._replace([line[columns] for line in lines], weight, total)
            dweight = all_reduce(total[()], operator.add, 32, 32)
            with lang.when(leads):
                dweights[choice] = dweight

    def _replace(self, runs: list[Array], weight: Value, total: Array) -> None:
        """Overwrites a run of `hidden`, of the gate and of any value, and adds to `total`."""
        gated, held = self.epilogue.gated, lang.alloc(runs[0].dtype, len(runs), self.length)
        function = replace(self.epilogue, activation="silu") if gated else self.epilogue
        times_slope = replace(function, training="backward")
        for n, run in enumerate(runs):
            move(held[n], run)
        loaded = [widen(held[n]) for n in range(len(runs))]
        for e, (unweighted, gate, *value) in enumerate(zip(*loaded, strict=True)):
            result, grad = lang.let(function(gate), "result"), lang.let(unweighted * weight, "grad")
            if gated:
                held[2, e] = grad * result
                result, grad = lang.let(result * value[0], "result"), grad * value[0]
            held[0, e], held[1, e] = result * weight, times_slope(grad, c=gate)
            total[()] = lang.fma(unweighted, result, total[()])
        for n, run in enumerate(runs):
            move(run, held[n])


def _own_row(rows: Array, dependent: bool) -> Value:
    """Launches a warp for each row, and waits for the kernel before."""
    isa.launch(lang.ceil_div(rows.shape[0], _WARPS), threads=32 * _WARPS, dependent=dependent)
    wait_and_launch_dependents(dependent)
    return lang.let(isa.block_index() * _WARPS + isa.warp_index(), "row")


def _runs(columns: Value, length: int, at_once: int) -> Iterator[list[tuple[Value, slice]]]:
    """A traced loop over this lane's runs of a row, so many at once, and whether each exists."""
    count = columns // length
    for turn in lang.loops(turn=lang.ceil_div(count, 32 * at_once)):
        numbers = [(turn * at_once + n) * 32 + isa.lane_index() for n in range(at_once)]
        yield [(n < count, slice(n * length, n * length + length)) for n in numbers]
