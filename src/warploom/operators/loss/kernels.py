"""The cross entropy and its gradient, from one read of the logits. Tilings are the norms'."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from warploom import isa, lang
from warploom.isa.copying import copy
from warploom.lang import Array
from warploom.library import Config, Gpu, Plan, Strided
from warploom.operators.loss.problem import IGNORED, CrossEntropy
from warploom.operators.norm.kernels import family
from warploom.operators.norm.kernels.forward import TileKernel


class _Kernel(TileKernel):
    """`dx` may be `x` itself. A target that is no class makes its row NaN, and is no address."""

    def __call__(
        self,
        x: Array,
        target: Array,
        loss: Array,
        classes: Any,
        scale: Array | None = None,
        dx: Array | None = None,
    ) -> None:
        tile = self.start(x)
        logits, wanted = tile.load(x), lang.let(target[tile.rows])[:, None]
        _, columns = lang.indices(logits)
        chosen = lang.full((self.tiling.tile_m, 1), 0.0)
        for i, _ in isa.elements(chosen):
            row = lang.minimum(tile.rows.start + i, x.shape[1] - 1)
            chosen[i, 0] = x[0, row, lang.minimum(lang.maximum(target[row], 0), classes - 1)]
        isa.sync_threads()  # with the reductions, this orders those reads before any block's stores
        logits = lang.where(columns < classes - tile.columns.start, logits, -math.inf)
        peak = tile.max(logits)
        weights = isa.fast_exp2((logits - peak) * math.log2(math.e))
        total = tile.sum(weights)

        counts = wanted != IGNORED
        validity = lang.where((wanted >= 0) & (wanted < classes), 1.0, math.nan)
        own = lang.where(counts, (lang.log(total) + (peak - chosen)) * validity, 0.0)
        with lang.when(tile.columns.start == 0):
            copy(loss[tile.rows, 0:1], own)
        if dx is not None and scale is not None:
            factor = lang.where(counts, lang.let(scale[tile.rows])[:, None] * validity, 0.0)
            slope = weights * (factor * isa.fast_reciprocal(total))
            copy(
                tile.of(dx),
                lang.where(columns == wanted - tile.columns.start, slope - factor, slope),
            )


def plan(problem: CrossEntropy, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    kernel, arguments = family.kernel_and_arguments(_Kernel, problem, config, operands, gpu)
    arguments["loss"] = operands["loss"].with_axis(1, 1)
    return Plan((family.launch(kernel, classes=problem.classes, **arguments),))


FAMILIES = {
    "rows": SimpleNamespace(candidates=family.candidates, estimate=family.estimate, plan=plan)
}
