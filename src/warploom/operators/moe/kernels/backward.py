"""An expert layer's backward pass. In order of expert, a row for each assignment, it finds:

    prefix      product
    up          argument = x @ gate_up.T        the activation's, which the forward pass dropped
    dhidden     hidden = dy @ down              the gradient of the activation's result
                `through_activation` then overwrites both, and finds `dweights`
    ddown       dy.T @ hidden
    dgate_up    argument.T @ x
    dx          argument @ gate_up              scattered, and then summed by token

A weight's gradient has the rows as its K, along which no producer gathers. So it takes a sorted
copy of `x` or of `dy`, and the other product that needs those rows then reads the copy too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from warploom.library import Config, Gpu
from warploom.library.families import Family
from warploom.library.plan import Plan, Step, Strided
from warploom.library.roofline import LAUNCH_US, memory_us
from warploom.operators.moe.kernels.layer import (
    LayerFamily,
    Operands,
    Part,
    aligned_rows,
    in_order,
)
from warploom.operators.moe.kernels.product import GroupedProduct
from warploom.operators.moe.kernels.routing import Routing, combine, sort_by_expert
from warploom.operators.moe.kernels.sorted_rows import gather, through_activation
from warploom.operators.moe.problem import GroupedGradient, MoeGradient
from warploom.operators.moe.request import lies_along
from warploom.tile.epilogue import Epilogue


class _Scratch(NamedTuple):
    """`dy` is free again by the time that it takes the rows of `dx`."""

    x: Strided
    dy: Strided
    argument: Strided
    hidden: Strided

    @staticmethod
    def of(problem: MoeGradient) -> "_Scratch":
        widths = problem.hidden, problem.hidden, problem.up_columns, problem.inner
        pairs = zip(_Scratch._fields, widths, strict=True)
        return _Scratch(
            *(aligned_rows(f"sorted {name}", problem.dtype, problem.rows, n) for name, n in pairs)
        )


@dataclass(frozen=True)
class _WeightGradient:
    """A `GroupedKernel` whose products are the operands of a `GroupedGradient`."""

    family: Family

    def candidates(self, product: Operands, gpu: Gpu) -> list[Config]:
        return self.family.candidates(self._problem(product), gpu, 0)

    def estimate(self, product: Operands, config: Config, gpu: Gpu) -> float:
        return self.family.estimate(self._problem(product), config, gpu)

    def plan(self, product: Operands, config: Config, gpu: Gpu) -> Plan:
        return self.family.plan(self._problem(product), config, product, gpu)

    def _problem(self, product: Operands) -> GroupedGradient:
        (groups, k, n), a = product["d"].shape, product["a"]
        return GroupedGradient(groups, a.shape[0], n, k, a.dtype)


@dataclass(frozen=True)
class BackwardFamily(LayerFamily):
    weight_gradient: Family

    def parts(self, problem: MoeGradient, operands: Operands) -> dict[str, Part]:
        routing, s = Routing.of(problem.experts, problem.rows), _Scratch.of(problem)

        def product(**arrays: Strided) -> Part:
            arrays["offsets"] = routing.offsets
            return self.kernel, GroupedProduct(arrays, Epilogue(problem.dtype))

        def gradient(a: Strided, b: Strided, d: Strided) -> Part:
            if lies_along(d, 1):
                a, b, d = b, a, d.permuted(0, 2, 1)
            arrays = {"a": a, "b": b, "d": d, "offsets": routing.offsets}
            return _WeightGradient(self.weight_gradient), arrays

        x = {"a": s.x} if problem.dgate_up else {"a": operands["x"], "sources": routing.tokens}
        dy = {"a": s.dy} if problem.ddown else {"a": operands["dy"], "sources": routing.tokens}
        gate_up = operands["gate_up"]
        parts = {
            "up": product(**x, b=gate_up.permuted(0, 2, 1), d=s.argument),
            "dhidden": product(**dy, b=operands["down"], d=s.hidden),
        }
        if problem.ddown:
            parts["ddown"] = gradient(s.dy, s.hidden, operands["ddown"])
        if problem.dgate_up:
            parts["dgate_up"] = gradient(s.argument, s.x, operands["dgate_up"])
        if problem.dx:
            parts["dx"] = product(a=s.argument, b=gate_up, d=s.dy, destinations=routing.assignments)
        return parts

    def routing_us(self, problem: MoeGradient, gpu: Gpu) -> float:
        passes = problem.dx + problem.dgate_up + problem.ddown
        columns = passes * problem.hidden + 2 * (problem.up_columns + problem.inner)
        size_bytes = problem.rows * columns * problem.dtype.size_bytes
        return (2 + passes) * LAUNCH_US + memory_us(size_bytes, gpu)

    def launches(
        self, problem: MoeGradient, operands: Operands, plans: Mapping[str, Plan], gpu: Gpu
    ) -> Plan:
        routing, s = Routing.of(problem.experts, problem.rows), _Scratch.of(problem)
        experts, scratch = operands["experts"], [*routing, s.argument, s.hidden]
        launches: list[Step | Plan] = [sort_by_expert(experts, routing, gpu)]
        if problem.dgate_up:
            launches.append(gather(operands["x"], routing, s.x, gpu))
        launches.append(plans["up"])
        if problem.ddown:
            launches.append(gather(operands["dy"], routing, s.dy, gpu))
        launches.append(plans["dhidden"])
        launches.append(
            through_activation(problem.activation, s.argument, s.hidden, routing, operands, gpu)
        )
        launches += [plans[name] for name in ("ddown", "dgate_up", "dx") if name in plans]
        if problem.dx:
            by_token = s.dy.cut(0, problem.tokens)
            launches.append(combine(by_token, experts, None, operands["dx"], problem.experts, gpu))
        scratch += [s.x] * problem.dgate_up + [s.dy] * (problem.ddown or problem.dx)
        return in_order(launches, scratch)
