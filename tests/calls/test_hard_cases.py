"""Faults that other libraries have had. Each test runs in the simulator, and on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from exact import BF16, E4M3, E5M2, F16, F32, Guarded, assert_exact, integers, product

import warploom as wl


@pytest.mark.parametrize("dtype, k", [(BF16, 24), (E4M3, 48)], ids=["bf16", "fp8"])
def test_a_depth_that_is_no_whole_tile_loses_no_tail(device, dtype, k):
    ones = torch.ones(64, k, device=device).to(dtype)
    assert (wl.linear(ones, ones.clone()) == k).all()


def test_a_depth_of_zero_gives_the_bias(device):
    bias, guarded = integers(device, 24), Guarded(device, 5, 24)
    wl.linear(integers(device, 5, 0), integers(device, 24, 0), bias, out=guarded.out)
    guarded.check(bias.double().expand(5, 24))
    assert wl.dot(integers(device, 3, 0), integers(device, 3, 0)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("batch, m, n", [(1, 0, 8), (1, 8, 0), (0, 8, 8)])
def test_an_empty_result_has_pytorchs_shape(device, batch, m, n):
    result = wl.matmul(integers(device, batch, m, 16), integers(device, batch, 16, n))
    assert (result.shape, result.dtype, result.device.type) == ((batch, m, n), BF16, device)
    images, weight = integers(device, 0, 8, 5, 5), integers(device, 4, 8, 3, 3)
    assert wl.conv2d(images, weight).shape == (0, 4, 3, 3)


VIEWS = {
    "packed": lambda new, rows, columns: new(rows, columns),
    "transposed": lambda new, rows, columns: new(columns, rows).T,
    "sliced": lambda new, rows, columns: new(rows + 2, 72)[1:-1, 3 : columns + 3],
    "stepped": lambda new, rows, columns: new(2 * rows, 3 * columns)[::2, ::3],
    "expanded": lambda new, rows, columns: new(1, columns).expand(rows, columns),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_ragged_product_are_exact(device, view):
    def new(*shape):
        return integers(device, *shape)

    a, b = VIEWS[view](new, 65, 17), VIEWS[view](new, 17, 33)
    shape, of_whole = {
        "transposed": ((33, 65), lambda whole: whole.T),
        "sliced": ((67, 40), lambda whole: whole[1:-1, 3:36]),
        "stepped": ((130, 66), lambda whole: whole[::2, ::2]),
    }.get(view, ((65, 33), lambda whole: whole))
    guarded = Guarded(device, *shape, view=of_whole)
    wl.matmul(a, b, out=guarded.out)
    guarded.check(product(a, b))


@pytest.mark.parametrize("shifted", "abd")
def test_a_pointer_one_element_off_gets_no_stale_plan(device, shifted):
    memory = integers(device, 2, 128 * 64 + 8)
    for shift in 0, 1, 0:
        a, b = (
            row[shift * (name == shifted) :][: 128 * 64].view(128, 64)
            for name, row in zip("ab", memory, strict=True)
        )
        guarded = Guarded(device, 128, 128, shift=shift * (shifted == "d"))
        wl.linear(a, b, out=guarded.out)
        guarded.check(product(a, b.T))


@pytest.mark.parametrize("rows", [8, 130])
def test_columns_past_a_slice_of_aligned_rows_are_untouched(device, rows):
    x, weight = integers(device, rows, 64), integers(device, 470, 64)
    guarded = Guarded(device, rows, 512, view=lambda big: big[:, :470])
    wl.linear(x, weight, out=guarded.out)
    guarded.check(product(x, weight.T))


def test_batches_broadcast_and_loop(device):
    queries = integers(device, 2, 72, 3, 64).transpose(1, 2)
    keys = integers(device, 2, 1, 80, 64)
    assert_exact(wl.matmul(queries, keys.mT), product(queries, keys.mT))


def test_fp8_sums_are_promoted_by_default(device):
    depth = 65536 if device == "cuda" else 20480
    ones = torch.ones(64, depth, device=device).to(E4M3)
    assert (wl.linear(ones, ones.clone(), out_dtype=F32) == depth).all()


@pytest.mark.parametrize("m", [129, 144])
def test_row_and_column_scales_each_keep_their_axis(device, m):
    a, b = integers(device, m, 128, dtype=E4M3), integers(device, 144, 128, dtype=E5M2).T
    rows = integers(device, m, 3, dtype=F32, low=1, high=5)[:, 1:2]
    columns = integers(device, 1, 288, dtype=F32, low=1, high=5)[:, ::2]
    guarded = Guarded(device, m, 144, dtype=F32)
    wl.matmul(a, b, scale_a=rows, scale_b=columns, out=guarded.out)
    guarded.check(product(a, b) * rows * columns)


def test_one_scale_may_be_an_array_a_number_or_missing(device):
    a, b = integers(device, 72, 128, dtype=E4M3), integers(device, 80, 128, dtype=E4M3)
    half = torch.tensor([0.5], device=device)
    for scale_a, scale_b, factor in [(half, half[0], 0.25), (0.5, None, 0.5), (None, half, 0.5)]:
        result = wl.linear(a, b, scale_a=scale_a, scale_b=scale_b)
        assert_exact(result, factor * product(a, b.T))
    assert_exact(wl.dot(a, b[:72], scale_x=0.25, scale_y=half), product(a, b.T).diagonal() * 0.125)


def test_block_scales_cover_ragged_last_blocks(device):
    a, b = integers(device, 65, 272, dtype=E4M3), integers(device, 144, 272, dtype=E4M3).T
    of_a, of_b = (integers(device, *s, dtype=F32, low=1, high=4) for s in [(65, 3), (3, 2)])
    result = wl.matmul(a, b, scale_a=of_a, scale_b=of_b, out_dtype=F32)
    wide_a = of_a.repeat_interleave(128, 1)[:, :272]
    wide_b = of_b.kron(torch.ones(128, 128, device=device))[:272, :144]
    assert_exact(result, product(a.float() * wide_a, b.float() * wide_b))


@pytest.mark.parametrize("m", [8, 136])
def test_the_epilogue_comes_in_the_documented_order(device, m):
    x, weight = integers(device, m, 64, dtype=F16), integers(device, 72, 64, dtype=F16)
    bias, c = integers(device, 72, dtype=F32), integers(device, m, 72, dtype=F16)
    expected = 2 * (0.5 * product(x, weight.T) - 3 * c + bias).relu() - 1

    options = {"activation": "relu", "epilogue": lambda y: 2 * y - 1}
    wl.linear(x, weight, bias, alpha=0.5, beta=-3, c=c, out=c, **options)

    assert_exact(c, expected)


def test_beta_of_zero_never_reads_c(device):
    x, weight = integers(device, 64, 24), integers(device, 64, 24)
    c = torch.full((64, 64), torch.nan, device=device, dtype=BF16)
    assert_exact(wl.linear(x, weight, c=c, beta=0), product(x, weight.T))


@pytest.mark.parametrize("m", [4, 136])
def test_swiglu_gates_the_second_half_with_the_first(device, m):
    x, weight = integers(device, m, 64), integers(device, 2 * 72, 64) / 8
    gate, value = product(x, weight.T).chunk(2, dim=-1)
    result = wl.linear(x, weight, activation="swiglu", constant_weights=True)
    torch.testing.assert_close(result.double(), F.silu(gate) * value, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("channels, groups", [(16, 1), (3, 1), (16, 16)])
def test_convolutions_are_exact_in_both_layouts(device, layout, channels, groups):
    x = integers(device, 2, channels, 9, 8).to(memory_format=layout)
    weight = integers(device, 16, channels // groups, 3, 3).to(memory_format=layout)
    bias, residual = integers(device, 16), integers(device, 2, 16, 5, 4).to(memory_format=layout)
    wide = [tensor.cpu().double() for tensor in (x, weight, bias)]

    result = wl.conv2d(x, weight, bias, 2, 1, 1, groups, residual=residual, activation="relu")

    assert_exact(result.cpu(), (F.conv2d(*wide, 2, 1, 1, groups) + residual.cpu()).relu())


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("images, channels, filters", [(3, 72, 40), (1, 20, 13)])
def test_a_channels_first_pointwise_convolution_is_exact(device, layout, images, channels, filters):
    x, weight = (
        integers(device, images, channels, 12, 14),
        integers(device, filters, channels, 1, 1),
    )
    bias, residual = integers(device, filters), integers(device, images, filters, 12, 14)
    wide = [tensor.cpu().double() for tensor in (x, weight, bias)]
    out = torch.full_like(residual, torch.nan, memory_format=layout)

    wl.conv2d(x, weight, bias, residual=residual, activation="relu", out=out)

    assert_exact(out.cpu(), (F.conv2d(*wide) + residual.cpu()).relu())


@pytest.mark.gpu
def test_an_output_of_over_two_billion_elements_has_its_last_rows():
    x, weight = integers("cuda", 65664, 64), integers("cuda", 32768, 64)
    out = torch.full((65664, 32768), torch.nan, device="cuda", dtype=BF16)
    wl.linear(x, weight, out=out)
    for rows in slice(0, 64), slice(32704, 32832), slice(-256, None):
        assert_exact(out[rows], product(x[rows], weight.T))
    assert not out.sum(dim=1).isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, size", [(BF16, 16), (F32, 3)])
def test_the_last_of_65537_batches_is_right(dtype, size):
    a, b = integers("cuda", 2, 65537, size, size, dtype=dtype)
    assert_exact(wl.matmul(a, b), product(a, b))
