"""The operands that a problem has when nothing is known of the caller's arrays."""

from warploom.ir.dtypes import DType, bf16, f32
from warploom.library import Problem
from warploom.library.plan import Strided
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tile.spec import SCALE_BLOCK


def packed_operands(problem: Problem) -> dict[str, Strided]:
    """Dense storage in the problem's layout, as aligned as the problem says."""
    match problem:
        case Matmul():
            operands = _matmul(problem)
        case Conv2d():
            operands = _conv2d(problem)
        case Dot():
            operands = _dot(problem)
    return {operand.base: operand for operand in operands}


def _matmul(problem: Matmul) -> list[Strided]:
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    rows, columns, ragged = (0, 1, 2), (0, 2, 1), problem.unaligned or ""
    a_order, b_order = (columns if flag else rows for flag in (problem.trans_a, problem.trans_b))
    result = (batch, m, problem.out_columns)
    operands = [
        _as_stated("a", problem.a, (batch, m, k), a_order, "a" in ragged),
        _as_stated("b", problem.b, (batch, k, n), b_order, "b" in ragged),
        _as_stated("d", problem.out, result, rows, "d" in ragged),
    ]
    if problem.bias:
        operands.append(Strided.packed("bias", _addend(problem.out), n))
    if problem.reads_c:
        operands.append(_as_stated("c", _addend(problem.out), result, rows, "d" in ragged))
    if problem.training == "forward":
        operands.append(_as_stated("z", problem.out, result, rows, "d" in ragged))
    if problem.scale_a != "block":
        return operands + _scales(problem, (batch, m, 1), (batch, 1, n))
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    return [
        *operands,
        Strided.packed("scale_a", f32, batch, m, k_blocks),
        _dense("scale_b", f32, (batch, k_blocks, n_blocks), b_order),
    ]


def _conv2d(problem: Conv2d) -> list[Strided]:
    order = (0, 1, 2, 3) if problem.channels_last else (0, 3, 1, 2)
    filters = (problem.out_channels, *problem.filter, problem.in_channels // problem.groups)
    result = (problem.batch, *problem.out_size, problem.out_channels)
    operands = [
        _dense("x", problem.dtype, (problem.batch, *problem.size, problem.in_channels), order),
        _dense("w", problem.dtype, filters, order),
        _dense("d", problem.out, result, order),
    ]
    if problem.bias:
        operands.append(Strided.packed("bias", _addend(problem.out), problem.out_channels))
    if problem.residual:
        operands.append(_dense("c", _addend(problem.out), result, order))
    return operands


def _dot(problem: Dot) -> list[Strided]:
    shape, ragged = (problem.m, problem.k), problem.unaligned or ""
    return [
        _as_stated("a", problem.a, shape, (0, 1), "a" in ragged),
        _as_stated("b", problem.b, shape, (0, 1), "b" in ragged),
        Strided.packed("d", problem.out, problem.m),
        *_scales(problem, (problem.m,), (problem.m,)),
    ]


def _addend(out: DType) -> DType:
    return bf16 if out.is_fp8 else out


def _scales(
    problem: Matmul | Dot, shape_a: tuple[int, ...], shape_b: tuple[int, ...]
) -> list[Strided]:
    modes = ("scale_a", problem.scale_a, shape_a), ("scale_b", problem.scale_b, shape_b)
    return [
        Strided.packed(name, f32, *shape)
        if mode == "row"
        else Strided(name, f32, shape, (0,) * len(shape))
        for name, mode, shape in modes
        if mode != "none"
    ]


def _dense(
    name: str, dtype: DType, shape: tuple[int, ...], order: tuple[int, ...], pitch: int = 1
) -> Strided:
    """`order` lists the axes from outermost to innermost; rows are padded to `pitch` elements."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = -(-step * max(shape[axis], 1) // pitch) * pitch
    return Strided(name, dtype, shape, tuple(strides))


def _as_stated(
    name: str, dtype: DType, shape: tuple[int, ...], order: tuple[int, ...], unaligned: bool
) -> Strided:
    """Packed storage, padded or shifted where packing would not give the stated alignment."""
    pitch = 16 // dtype.size_bytes
    if not unaligned:
        return _dense(name, dtype, shape, order, pitch)
    shifted = shape[order[-1]] % pitch == 0
    strides = _dense(name, dtype, shape, order).strides
    return Strided(name, dtype, shape, strides, alignment_bytes=dtype.size_bytes if shifted else 16)
