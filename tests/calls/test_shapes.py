"""From a call to the operands of a kernel. Here the float64 reference stands in for the kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from exact import BF16, E4M3, F32, assert_exact, integers, product
from hypothesis import given, settings
from hypothesis import strategies as st

import warploom as wl
from warploom import calls
from warploom.calls import performing
from warploom.ir.dtypes import bf16, e4m3, f32
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.calls import public_call
from warploom.tuning.operands import host_operands

pytestmark = pytest.mark.usefixtures("reference_for_kernels")


@st.composite
def views(draw, shape, dtype=F32, may_expand=True):
    """A tensor of this shape whose dimensions are in any order, padded, stepped or expanded."""
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in reversed(order):
        if not (may_expand and draw(st.integers(0, 7)) == 0):
            strides[axis] = step
            step *= max(shape[axis], 1) + draw(st.sampled_from([0, 0, 0, 1]))
    offset = draw(st.sampled_from([0, 0, 1]))
    return integers("cpu", step + offset, dtype=dtype).as_strided(shape, strides, offset)


def broadcasting_to(shape):
    kept = st.tuples(*(st.sampled_from([size, size, 1]) for size in shape))
    return st.builds(lambda sizes, skip: sizes[skip:], kept, st.sampled_from([0, 0, 1, 3]))


SIZES = st.sampled_from([1, 2, 3, 4, 2, 3, 4, 0])
BATCHES = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@settings(max_examples=250)
@given(st.data(), BATCHES, SIZES, SIZES, SIZES)
def test_matmul_broadcasts_and_follows_strides_as_pytorch_does(data, batch, m, n, k):
    def draw(*shape, **options):
        return data.draw(views(shape, **options))

    a, b = (
        draw(*data.draw(st.one_of(*[broadcasting_to(batch).map(lambda s, t=tail: s + t)] * 4, k1)))
        for tail, k1 in [((m, k), st.just((k,))), ((k, n), st.just((k,)))]
    )
    expected, options = 2 * product(a, b), {}
    if a.ndim > 1 and b.ndim > 1 and data.draw(st.booleans()):
        options["scale_a"] = draw(*data.draw(broadcasting_to(expected.shape[:-2])), m, 1)
        options["scale_b"] = draw(*data.draw(broadcasting_to(expected.shape[:-2])), 1, n)
        expected = expected * options["scale_a"] * options["scale_b"]
    if data.draw(st.booleans()):
        options |= {"c": draw(*data.draw(broadcasting_to(expected.shape))), "beta": -1}
        expected = expected - options["c"]
    if b.ndim > 1 and data.draw(st.booleans()):
        options["bias"] = draw(n)
        expected = expected + options["bias"]
    if data.draw(st.booleans()):
        options["out"] = draw(*expected.shape, may_expand=False)

    for _ in "general", "quick":
        options.get("out", torch.empty(0)).fill_(math.nan)
        assert_exact(wl.matmul(a, b, alpha=2, **options), expected)


@settings(max_examples=80)
@given(st.data(), BATCHES, SIZES)
def test_dot_broadcasts_all_but_the_last_axis(data, rows, k):
    x, y = (data.draw(views((*data.draw(broadcasting_to(rows)), k))) for _ in "xy")
    scale_x = data.draw(views(x.shape[:-1]))
    scale_y = data.draw(views((*y.shape[:-1], 1)))

    result = wl.dot(x, y, scale_x=scale_x, scale_y=scale_y)

    assert_exact(result, (x.double() * scale_x[..., None] * y * scale_y).sum(-1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"stride": 2, "padding": 1},
        {"stride": [1, 2], "padding": (2, 0), "dilation": (2,)},
        {"padding": "same"},
        {"padding": "same", "dilation": (3, 1)},
        {"padding": "valid", "groups": 2},
    ],
    ids=str,
)
def test_conv2d_has_pytorchs_geometry(batch, geometry):
    x = integers("cpu", *batch, 4, 7, 6, dtype=F32)
    weight = integers("cpu", 6, 4 // geometry.get("groups", 1), 2, 3, dtype=F32)
    bias = integers("cpu", 6, dtype=F32)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), **geometry)
    residual = integers("cpu", *expected.shape, dtype=F32)

    result = wl.conv2d(x, weight, bias, **geometry, residual=residual, activation="relu")

    assert_exact(result, (expected + residual).relu())


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
def test_conv2d_returns_the_layout_that_pytorch_would(taps, x_format, weight_format):
    x = integers("cpu", 2, 4, 5, 5, dtype=F32).to(memory_format=x_format)
    weight = integers("cpu", 6, 4, taps, taps, dtype=F32).to(memory_format=weight_format)
    assert wl.conv2d(x, weight).stride() == F.conv2d(x, weight).stride()


@pytest.mark.parametrize(
    "problem",
    [
        *(Matmul(16, 24, 32, trans_a=a, trans_b=b) for a in (False, True) for b in (False, True)),
        Matmul(1, 24, 100),
        Matmul(1, 24, 100, unaligned=""),
        Matmul(5, 7, 9, batch=3, bias=True, activation="gelu", residual=True, out=f32),
        Matmul(16, 32, 32, unaligned="ad", activation="swiglu"),
        Matmul(1, 16, 32, a=e4m3, b=e4m3, scale_a="row", scale_b="row", fast_accumulate=True),
        Matmul(16, 16, 32, a=e4m3, b=e4m3, scale_a="tensor", scale_b="row"),
        Matmul(1, 256, 256, a=e4m3, b=e4m3, scale_a="block", scale_b="block"),
        Conv2d(1, (6, 6), 8, 8, (3, 3), bias=True, residual=True),
        Conv2d(2, (6, 6), 3, 8, (2, 2), channels_last=False, extra_padding=(1, 1)),
        Dot(1, 100, scale_a="row"),
        Dot(4, 32, out=bf16, scale_a="tensor", unaligned="b"),
    ],
    ids=str,
)
def test_a_tuned_problem_is_the_problem_that_its_call_makes(problem, problems):
    public_call(problem, host_operands(problem))()
    assert problems == [problem]


def test_a_batch_that_shares_its_weight_becomes_rows(problems):
    x, weight = integers("cpu", 2, 3, 5, 8), integers("cpu", 16, 8)
    wl.linear(x, weight)
    wl.linear(x[:, :, -1:], weight)
    assert problems == [Matmul(30, 16, 8), Matmul(6, 16, 8)]


def test_batch_dimensions_that_do_not_collapse_loop_over_the_shorter(problems):
    heads = integers("cpu", 2, 16, 5, 8).transpose(1, 2)
    assert_exact(wl.matmul(heads, heads.mT), product(heads, heads.mT))
    assert problems == [Matmul(16, 16, 8, batch=5)] * 2


def test_a_column_major_output_swaps_the_operands(problems):
    a, b, out = integers("cpu", 8, 32), integers("cpu", 32, 16), integers("cpu", 16, 8).T
    assert_exact(wl.matmul(a, b, out=out), product(a, b))
    assert problems == [Matmul(16, 8, 32, trans_a=True, trans_b=True)]


def test_a_linear_layers_scales_are_laid_out_as_its_weight_is():
    x, weight = integers("cpu", 3, 256, dtype=E4M3), integers("cpu", 256, 256, dtype=E4M3)
    rows, columns, x_blocks, blocks = (
        integers("cpu", *shape, dtype=F32, low=1, high=9)
        for shape in [(3, 1), (256, 1), (3, 2), (2, 2)]
    )
    for scale in columns, columns.T:
        result = wl.linear(x, weight, scale_a=rows, scale_b=scale)
        assert_exact(result, product(x, weight.T) * rows * columns.T)
    assert_exact(
        wl.linear(x, weight, scale_a=x_blocks, scale_b=blocks),
        product(
            x.float() * x_blocks.repeat_interleave(128, 1),
            (weight.float() * blocks.kron(torch.ones(128, 128))).T,
        ),
    )


@pytest.mark.parametrize("out_dtype", [wl.f32, F32, "float32"], ids=repr)
def test_the_output_type_defaults_to_outs_then_to_the_inputs(out_dtype):
    a, narrow = integers("cpu", 4, 4), integers("cpu", 4, 4, dtype=E4M3)
    assert wl.matmul(a, a, out_dtype=out_dtype).dtype == F32
    assert wl.matmul(a, a, out=torch.empty(4, 4)).dtype == F32
    assert wl.matmul(a.half(), a.half()).dtype == torch.float16
    assert wl.matmul(narrow, narrow).dtype == BF16
    assert wl.dot(a, a).dtype == F32


def test_a_warm_call_takes_the_quick_path_with_new_addresses_and_numbers(monkeypatch):
    wl.matmul(integers("cpu", 4, 8), integers("cpu", 8, 8))
    monkeypatch.setattr(performing, "_perform_any", None)
    a, b = integers("cpu", 4, 8), integers("cpu", 8, 8)
    assert_exact(wl.matmul(a, b, alpha=3, scale_a=0.5), 1.5 * product(a, b))


def test_a_warm_call_still_refuses_an_overlap_and_a_negated_view():
    a, b, out = integers("cpu", 3, 8, 8, dtype=F32)
    wl.matmul(a, b, out=out)
    with pytest.raises(wl.Error, match="`out` overlaps `b`"):
        wl.matmul(a, b, out=b)
    with pytest.raises(wl.Error, match="negated lazily"):
        wl.matmul(torch._neg_view(a), b, out=out)


def test_out_may_be_the_addend_or_lie_between_an_inputs_rows():
    a, b, c = integers("cpu", 3, 8, 8)
    expected = c + 2 * product(a, b)
    for _ in range(2):
        wl.matmul(a, b, c=c, beta=1, out=c)
    assert_exact(c, expected)
    left, right = integers("cpu", 8, 16).chunk(2, dim=1)
    assert_exact(wl.matmul(left, b, out=right), product(left, b))


def test_writing_out_is_seen_by_autograd():
    a, saved = integers("cpu", 2, 4, 4, dtype=F32)
    for _ in "general", "quick":
        loss = (torch.ones(4, 4, requires_grad=True) * saved).sum()
        wl.matmul(a.clone(), a.clone(), out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_tables_stay_bounded_as_shapes_change(monkeypatch):
    calls.forget()
    monkeypatch.setattr(performing, "MOST_ENTRIES", 4)
    a, b = integers("cpu", 10, 8), integers("cpu", 8, 8)
    for rows in [*range(1, 11)] * 2:
        assert_exact(wl.matmul(a[:rows], b), product(a[:rows], b))
    assert len(performing._warm) == len(performing._prepared) == 4
