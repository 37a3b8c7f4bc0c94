"""`wl.linear` with a 4-bit weight, as a user calls it."""

import ml_dtypes
import numpy as np
import pytest
from plans import everywhere

import warploom as wl
from warploom import workloads
from warploom.operators.quantized.problem import QuantizedLinear

torch = pytest.importorskip("torch")

N, K = 48, 256


def exact_weight(device, n=N, k=K):
    """Small integers times powers of two, so that every product and sum is exact."""
    random = torch.Generator().manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32, generator=random)
    zeros = torch.randint(-(2**31), 2**31, (n // 8, k // 64), dtype=torch.int32, generator=random)
    scales = 2.0 ** torch.randint(-2, 2, (n, k // 64), generator=random).half()
    weight = wl.QuantizedWeight.from_compressed_tensors(
        *(x.to(device) for x in (packed, scales, zeros))
    )
    return weight, weight.dequantize().double()


def integers(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def device_of(place):
    return "cuda" if place == "gpu" else "cpu"


@everywhere
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, :K],
        lambda x: x[..., :K],
        lambda x: x[:, 1:4, 1 : K + 1],
        lambda x: x[:, :2, ::2],
        lambda x: x[0, :1, :K].expand(3, K),
        lambda x: x[:0, :, :K],
    ],
    ids=["vector", "many rows", "off by one", "spread", "expanded", "empty"],
)
def test_any_view_of_x_is_exact(view, place):
    weight, values = exact_weight(device_of(place))
    x = view(integers(2, 40, 2 * K, device=device_of(place)))

    assert torch.equal(wl.linear(x, weight, out_dtype=wl.f32).double(), x.double() @ values.T)


@everywhere
@pytest.mark.parametrize("rows", [1, 40], ids=["mma", "wgmma"])
def test_scales_are_exact_over_their_stated_range_and_never_quietly_wrong_past_it(rows, place):
    device, random = device_of(place), torch.Generator().manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, (N, K // 8), dtype=torch.int32, generator=random)
    scales = (2.0 ** torch.tensor([-93, 26, 27]).repeat(N // 3)).bfloat16()[:, None]
    weight = wl.QuantizedWeight.from_compressed_tensors(packed.to(device), scales.to(device))
    x = integers(rows, K, device=device)

    found = wl.linear(x, weight, out_dtype=wl.f32).double()

    is_right = found == x.double() @ weight.dequantize().double().T
    assert is_right[:, 0::3].all() and is_right[:, 1::3].all()
    assert (is_right | ~found.isfinite()).all()


@everywhere
def test_every_term_at_once_in_place(place):
    device = device_of(place)
    (weight, values), x = exact_weight(device), integers(2, 3, K, device=device)
    shapes = (N,), (2, 3, N + 5), (2, 3, 1), (N, 1)
    bias, wide, of_rows, of_columns = (
        integers(*s, device=device, dtype=torch.float32) for s in shapes
    )
    c, before = wide[..., :N], wide.clone()
    wanted = 2 * of_rows * of_columns.T * (x.double() @ values.T) - c + bias

    wl.linear(
        x, weight, bias, alpha=2, beta=-1, c=c, scale_a=of_rows, scale_b=of_columns,
        activation="relu", epilogue=lambda y: y + 1, out=c,
    )  # fmt: skip

    assert torch.equal(c.double(), wanted.relu() + 1) and torch.equal(
        wide[..., N:], before[..., N:]
    )


@everywhere
def test_with_alpha_0_x_is_never_read(place):
    device = device_of(place)
    x, bias = torch.full((2, K), torch.nan, device=device).half(), integers(N, device=device).half()
    assert torch.equal(wl.linear(x, exact_weight(device)[0], bias, alpha=0), bias.expand(2, N))


def test_numpy_arrays_give_numpy_arrays():
    weight = wl.quantize(np.eye(32, dtype=np.float32) * 4, "mxfp4")
    x = np.arange(32).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(wl.linear(x, weight), 4 * x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: wl.linear(integers(2, K).float(), q), "`x`.*float32"),
        (lambda q: wl.linear(integers(2, K + 8), q), "inner sizes"),
        (lambda q: wl.linear(integers(2, K), q, integers(N + 1)), "`bias`"),
        (lambda q: wl.linear(integers(2, K), q, scale_a=torch.ones(2)), "`scale_a`"),
        (lambda q: wl.matmul(integers(2, N), q), "with `linear`"),
        (lambda q: wl.linear(integers(2, 32), wl.quantize(torch.ones(2, 8, 32))), "Use moe"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wl.Error, match=message):
        call(exact_weight("cpu")[0])


def test_a_table_with_a_group_size_states_4_bit_layers(tmp_path):
    (tmp_path / "w.csv").write_text("m,n,k,group_size,extra\n1,64,512,512,zero_points+bias\n")
    (entry,) = workloads.read(tmp_path / "w.csv").entries
    assert entry.problem == QuantizedLinear(1, 64, 512, 128, zero_points=True, bias=True)


@pytest.mark.gpu
def test_a_graph_replays_on_a_side_stream_with_the_same_bits():
    (weight, values), x = exact_weight("cuda", 512, 2048), integers(5, 2048, device="cuda")
    graph, first = torch.cuda.CUDAGraph(), wl.linear(x, weight, out_dtype=wl.f32)
    with torch.cuda.graph(graph):
        out = wl.linear(x, weight, out_dtype=wl.f32)
    x.neg_()
    graph.replay()

    assert torch.equal(out, -first) and torch.equal(out.double(), x.double() @ values.T)
