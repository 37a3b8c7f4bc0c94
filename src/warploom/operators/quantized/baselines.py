"""The same layer with a 16-bit weight, and beside it PyTorch's own 4-bit kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from warploom.ir.dtypes import bf16
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.matmul import baselines as dense
from warploom.operators.matmul.problem import Matmul
from warploom.operators.quantized.packing import SYMMETRIC_ZERO, Packed
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.operators.quantized.reference import unpacked, unpacked_codes

_INNER_TILES = 8  # of 16 columns, that PyTorch's kernel packs together


def baselines(problem: QuantizedLinear, on_gpu: bool) -> dict[str, Baseline]:
    p = problem
    twin = Matmul(
        p.m, p.n, p.k, 1, p.dtype, p.dtype, p.out, bias=p.bias, activation=p.activation,
        residual=p.residual, scale_a=p.scale_a, scale_b=p.scale_b, epilogue=p.epilogue,
    )  # fmt: skip
    found = {
        name: replace(baseline, arrange=partial(_dequantized, p, baseline.arrange))
        for name, baseline in dense.baselines(twin, on_gpu).items()
    }
    is_bare = p == QuantizedLinear(p.m, p.n, p.k, p.group_size, zero_points=p.zero_points)
    if on_gpu and is_bare and p.dtype == bf16 and p.n % 8 == 0 and p.k % (16 * _INNER_TILES) == 0:
        run, arrange = partial(_int4_product, p), partial(_int4_operands, p)
        found["torch int4"] = Baseline(run, arrange=arrange, competes=False)
    return found


def _dequantized(
    problem: QuantizedLinear, arrange: Callable[[Operands], Operands], operands: Operands
) -> Operands:
    """The operands of the matmul that has this weight in 16 bits."""
    x, packed = operands["x"], Packed(*map(operands.get, Packed._fields))
    weight = unpacked(problem.encoding, packed, problem.n, problem.k).to(x.dtype)
    if problem.act_order:
        weight = weight[..., operands["order"].argsort()]
    found = {"a": x[None], "b": weight.contiguous().mT}
    found |= {name: operands[name][None] for name in ("c", "d") if name in operands}
    shapes = {"bias": (-1,), "scale_a": (1, -1, 1), "scale_b": (1, 1, -1)}
    found |= {name: operands[name].view(shapes[name]) for name in shapes.keys() & operands.keys()}
    return arrange(found)


def _int4_operands(problem: QuantizedLinear, operands: Operands) -> Operands:
    """PyTorch's weights are `(code - 8) * scale + offset`, with even columns in the high nibble."""
    codes = unpacked_codes(operands["codes"], problem.n, problem.k)[0].to(torch.uint8)
    pairs = (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous()
    scales = operands["scales"][0, :, : problem.n]
    zeros = operands["zeros"][0, :, : problem.n].float() if problem.zero_points else SYMMETRIC_ZERO
    offsets = ((SYMMETRIC_ZERO - zeros) * scales).to(scales.dtype)
    return operands | {
        "int4": torch._convert_weight_to_int4pack(pairs, _INNER_TILES),
        "tables": torch.stack([scales, offsets], -1),
    }


def _int4_product(problem: QuantizedLinear, operands: Operands) -> Array:
    x, weight, tables = operands["x"], operands["int4"], operands["tables"]
    return torch._weight_int4pack_mm(x, weight, problem.group_size, tables)
