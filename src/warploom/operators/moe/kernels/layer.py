"""An expert layer as four launches: sort, gather and multiply, multiply and scatter, combine.

A configuration has each product's parameters, under a prefix: "up_" or "down_".
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import DType
from warploom.library import Config, Gpu
from warploom.library.operands import as_stated
from warploom.library.plan import Plan, Step, Strided
from warploom.library.repack import repack_all, zeroing
from warploom.library.roofline import LAUNCH_US, memory_us
from warploom.operators.moe.kernels.product import GroupedKernel, GroupedProduct
from warploom.operators.moe.kernels.routing import Routing, combine, sort_by_expert
from warploom.operators.moe.problem import Moe
from warploom.tile.epilogue import Epilogue

Operands = Mapping[str, Strided]
Part = tuple[GroupedKernel, Any]  # a kernel, and the product that it computes

_RIVALS = 5  # of each product's best configuration


@dataclass(frozen=True)
class LayerFamily:
    """Weights of another kind replace `plain` and `products`, and bring a kernel for those.

    The backward pass replaces `parts`, `routing_us` and `launches`.
    """

    kernel: GroupedKernel

    def plain(self, problem: Any) -> Moe:
        return problem

    def products(self, problem: Any, operands: Operands) -> Iterable[Any]:
        up, down = intermediates(problem, operands["x"])
        up["b"] = operands["gate_up"].permuted(0, 2, 1)
        down["b"] = replace(operands["down"].permuted(0, 2, 1), constant=True)
        activated, plain = Epilogue(problem.dtype, problem.activation), Epilogue(problem.dtype)
        return GroupedProduct(up, activated), GroupedProduct(down, plain)

    def parts(self, problem: Any, operands: Operands) -> dict[str, Part]:
        """By the prefix of their parameters."""
        up, down = self.products(problem, operands)
        return {"up": (self.kernel, up), "down": (self.kernel, down)}

    def routing_us(self, problem: Any, gpu: Gpu) -> float:
        """All but the products: the sort before them, and the sum after them."""
        results_bytes = (problem.rows + problem.tokens) * problem.hidden * problem.dtype.size_bytes
        return 2 * LAUNCH_US + memory_us(results_bytes, gpu)

    def launches(self, problem: Any, operands: Operands, plans: dict[str, Plan], gpu: Gpu) -> Plan:
        """The whole call, from the plans of its `parts`."""
        up, down = intermediates(problem, operands["x"])
        routing, results = Routing.of(problem.experts, problem.rows), down["d"]
        by_token, experts = results.cut(0, problem.tokens), operands["experts"]
        last = combine(by_token, experts, operands["weights"], operands["d"], problem.experts, gpu)
        first = sort_by_expert(experts, routing, gpu)
        return in_order([first, *plans.values(), last], [*routing, up["d"], results])

    def candidates(self, problem: Any, gpu: Gpu, split_k: int) -> list[Config]:
        """The times add up, so each product's rivals are tried beside the others' best."""
        parts = self.parts(problem, problem.operands())
        ranked = {prefix: _ranked(*part, gpu) for prefix, part in parts.items()}
        if not all(ranked.values()):
            return []
        best = {prefix: configs[0] for prefix, configs in ranked.items()}
        rivals = [best | {prefix: each} for prefix in ranked for each in ranked[prefix][1:]]
        return [join_configs(**configs) for configs in (best, *rivals)]

    def estimate(self, problem: Any, config: Config, gpu: Gpu) -> float:
        parts = self.parts(problem, problem.operands())
        own = split_config(config, parts)
        times = (kernel.estimate(each, own[p], gpu) for p, (kernel, each) in parts.items())
        return sum(times) + self.routing_us(self.plain(problem), gpu)

    def plan(self, problem: Any, config: Config, operands: Operands, gpu: Gpu) -> Plan:
        if problem.flops == 0:
            outputs = [operands[name] for name in problem.outputs if name in operands]
            return Plan(repack_all([zeroing(output) for output in outputs], gpu))
        parts = self.parts(problem, operands)
        own = split_config(config, parts)
        plans = {p: kernel.plan(each, own[p], gpu) for p, (kernel, each) in parts.items()}
        return self.launches(self.plain(problem), operands, plans, gpu)


def _ranked(kernel: GroupedKernel, product: Any, gpu: Gpu) -> list[Config]:
    times = {}
    for config in kernel.candidates(product, gpu):
        with contextlib.suppress(Error):
            times[config] = kernel.estimate(product, config, gpu)
    return sorted(times, key=times.__getitem__)[: 1 + _RIVALS]


def join_configs(**configs: Config) -> Config:
    """One configuration, from each product's under its prefix."""
    named = {f"{p}_{name}": value for p, own in configs.items() for name, value in own.parameters}
    return Config.of(configs["up"].family, **named)


def split_config(config: Config, prefixes: Iterable[str]) -> dict[str, Config]:
    named: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes}
    for name, value in config.parameters:
        prefix = next((p for p in named if name.startswith(f"{p}_")), None)
        if prefix is None:
            raise Error(f"the {config.family} family has no parameter `{name}`.")
        named[prefix][name.removeprefix(f"{prefix}_")] = value
    return {prefix: Config.of(config.family, **own) for prefix, own in named.items()}


def intermediates(problem: Moe, x: Strided) -> tuple[dict[str, Strided], dict[str, Strided]]:
    """The operands of the layer's two grouped products, but for their weights."""
    offsets, places, tokens = Routing.of(problem.experts, problem.rows)
    hidden = aligned_rows("hidden", x.dtype, problem.rows, problem.inner)
    results = aligned_rows("results", x.dtype, problem.rows, problem.hidden)
    # The first product lets the second start only after the sort, and all before it, has ended. So
    # the second may read the offsets, and its weights, at once.
    settled = replace(offsets, constant=True)
    return (
        {"a": x, "d": hidden, "offsets": offsets, "sources": tokens},
        {"a": hidden, "d": results, "offsets": settled, "destinations": places},
    )


def in_order(launches: Iterable[Step | Plan], scratch: Iterable[Strided]) -> Plan:
    """One plan of all these, which pass each other the `scratch` arrays."""
    sizes = {x.base: x.shape[0] * x.strides[0] * x.dtype.size_bytes for x in scratch}
    steps: list[Step] = []
    for plan in (Plan((each,)) if isinstance(each, Step) else each for each in launches):
        steps += plan.steps
        # Two products may each copy one weight in a way of their own, and take turns in its room.
        sizes |= {base: max(n, sizes.get(base, 0)) for base, n in plan.scratch_bytes.items()}
    return Plan(tuple(steps), sizes)


def aligned_rows(name: str, dtype: DType, rows: int, columns: int) -> Strided:
    return as_stated(name, dtype, (rows, columns), (0, 1), unaligned=False)
