"""The wmma convolution of the examples, on every kind of overlapping index."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from contractions import DEVICES, instructions, integers, run, unset

import warploom as wl

PATH = str(Path(__file__).parents[2] / "examples" / "conv_tensorcore.py")
EXAMPLE = runpy.run_path(PATH)
WMMA = {"wmma_fill", "wmma_load_a", "wmma_load_b", "wmma_mma", "wmma_store"}
ONE_TILE = {"warps": (1, 1), "tiles": (1, 1), "chunk": 1}
SOME_TILES = {"warps": (2, 1), "tiles": (1, 2), "chunk": 2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("sizes", "geometry", "tiling", "column"),
    [
        pytest.param((32, 3, 32, 32, 3), {"stride": 2}, SOME_TILES, "kw", id="stride"),
        pytest.param(
            (32, 3, 32, 32, 3), {"dilation": 2, "padding": 2}, SOME_TILES, "kw * 2", id="dilation"
        ),
        pytest.param((32, 4, 32, 32, 3), {"padding": 0}, SOME_TILES, "kw", id="no padding"),
        pytest.param((16, 2, 16, 16, 3), {}, ONE_TILE, "kw", id="one tile of everything"),
        pytest.param((32, 2, 32, 32, 1), {"padding": 0}, SOME_TILES, "kw", id="1x1 filter"),
        pytest.param((48, 1, 48, 48, 3), {}, SOME_TILES, "kw", id="one pixel, ragged tiles"),
    ],
)
def test_all_five_instructions_match_whatever_the_geometry(device, sizes, geometry, tiling, column):
    a_shape, w_shape, out_shape = EXAMPLE["shapes"](*sizes, **geometry)
    a, w = integers(*a_shape, dtype=wl.f16), integers(*w_shape, dtype=wl.f16)
    out = unset(*out_shape, dtype=wl.f32)

    s = EXAMPLE["schedule"](EXAMPLE["conv"].trace(a, w, out, **geometry), **tiling)
    run(device, s.proc, a, w, out)

    assert instructions(s) == WMMA
    (load,) = (line for line in str(s.proc).splitlines() if "wmma_load_a" in line)
    assert f", {column}, ci, :, :])" in load
    np.testing.assert_array_equal(out, EXAMPLE["reference"](a, w, out_shape[1], **geometry))


def test_a_fragment_loads_from_a_shared_image_with_a_halo():
    """The load reads `a_shared[y + kh, x + kw, ...]`, where neighbouring windows overlap."""
    a_shape, w_shape, out_shape = EXAMPLE["shapes"](16, 2, 16, 16)
    a, w = integers(*a_shape, dtype=wl.f16), integers(*w_shape, dtype=wl.f16)
    out = unset(*out_shape, dtype=wl.f32)
    s = wl.Schedule(EXAMPLE["conv"].trace(a, w, out)).cache_write("out", "fragment", at="o")
    s = s.reorder("ic", "kh", "kw", "nn", "oo", "ii").cache_read("a", "shared", at="n").pad("n")
    s = s.cache_read("a_shared", "fragment", at="kw", name="a_tile")
    s = s.cache_read("w", "fragment", at="kw", name="w_tile")
    for loop, name in [
        ("nn_init", "fill"),
        ("a_tile_0", "load_a"),
        ("w_tile_0", "load_b"),
        ("nn", "mma"),
        ("out_fragment_0", "store"),
    ]:
        s = s.blockize(loop).tensorize(loop, getattr(wl.isa, f"wmma_{name}"))

    wl.simulate(s.bind("a_shared_4", "thread.x").proc, a, w, out)

    assert "isa.wmma_load_a(a_tile, a_shared[y + kh, x + kw, ic, :, :])" in str(s.proc)
    assert "wl.when" not in str(s.proc)
    np.testing.assert_array_equal(out, EXAMPLE["reference"](a, w, 2))


def test_the_example_checks_a_small_size_and_compiles_the_full_one(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(sys, "argv", [PATH])

    EXAMPLE["main"]()

    printed = capsys.readouterr().out
    assert "exact in the simulator" in printed and "compiled to 96 wmma.mma" in printed


@pytest.mark.gpu
def test_the_full_size_is_exact_on_the_card(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [PATH])
    EXAMPLE["main"]()
    assert "Full size: exact on" in capsys.readouterr().out
