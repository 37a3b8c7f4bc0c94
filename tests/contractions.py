"""Contractions and convolutions as plain loops, with exact references, for the schedules' tests."""

import numpy as np
import pytest

import warploom as wl
from warploom import ir
from warploom.ir import walk

DEVICES = ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def integers(*shape, dtype=wl.bf16, order="C", seed=0):
    values = np.random.default_rng([seed, *shape]).integers(-2, 3, shape)
    return np.asarray(values.astype(np.float32).astype(dtype.numpy), order=order)


def unset(*shape, dtype=wl.bf16, order="C"):
    return np.full(shape, np.nan, dtype.numpy, order)


def wide(array):
    return array.astype(np.float64)


def product(x, y):
    return wl.cast(x, wl.f32) * wl.cast(y, wl.f32)


def instructions(schedule):
    calls = [s for s in walk.statements(schedule.proc.body) if isinstance(s, ir.Call)]
    return {call.callee.name.removeprefix("isa.") for call in calls}


def run(device, proc, *args, target="sm_90a"):
    """Changes the NumPy arrays in place, on either device."""
    if device == "simulator":
        wl.simulate(proc, *args)
        return
    import torch

    def whole(array):
        return array if array.base is None else array.base

    def bits(array):
        return whole(array).ravel(order="K").view(np.uint8)

    def view(array, memory):
        typed = memory.view(getattr(torch, array.dtype.name))
        start = array.ctypes.data - whole(array).ctypes.data
        strides = [stride // array.itemsize for stride in array.strides]
        return typed.as_strided(array.shape, strides, start // array.itemsize)

    arrays = {n: arg for n, arg in enumerate(args) if isinstance(arg, np.ndarray)}
    copies = {n: torch.from_numpy(bits(array)).cuda() for n, array in arrays.items()}
    kernel = wl.compile(proc, target=target)
    kernel(*(view(arg, copies[n]) if n in arrays else arg for n, arg in enumerate(args)))
    for n, array in arrays.items():
        bits(array)[:] = copies[n].cpu().numpy()


def assert_exact(result, expected):
    np.testing.assert_array_equal(
        wide(result), wide(expected.astype(np.float32).astype(result.dtype))
    )


def check(device, s, a, b, d):
    run(device, s.proc, a, b, d)
    assert_exact(d, wide(a) @ wide(b))


@wl.kernel
def matmul(a, b, d):
    for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for k in wl.loops(k=a.shape[1]):
            acc[()] += product(a[i, k], b[k, j])
        d[i, j] = acc[()]


@wl.kernel
def einsum(a, b, d, *, spec):
    (left, right), out = (spec.split("->")[0].split(",")), spec.split("->")[1]
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    summed = [letter for letter in sizes if letter not in out]

    def nest(letters):
        for indices in wl.loops(**{letter: sizes[letter] for letter in letters}):
            yield dict(zip(letters, indices if len(letters) > 1 else [indices], strict=True))

    for outer in nest(out):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for inner in nest(summed):
            at = (outer | inner).get
            acc[()] += product(a[tuple(map(at, left))], b[tuple(map(at, right))])
        d[tuple(outer.values())] = acc[()]


@wl.kernel
def convolution(x, w, d, *, stride=1, padding=0, dilation=1):
    """x is [n, y, x, c], w is [k, r, s, c] and d is [n, p, q, k], whatever their strides."""
    for n, p, q, k in wl.loops(**dict(zip("npqk", d.shape, strict=True))):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for r, s, c in wl.loops(**dict(zip("rsc", w.shape[1:], strict=True))):
            y, z = (o * stride + t * dilation - padding for o, t in ((p, r), (q, s)))
            inside = (y >= 0) & (y < x.shape[1]) & (z >= 0) & (z < x.shape[2])
            acc[()] += product(wl.select(inside, x[n, y, z, c], 0), w[k, r, s, c])
        d[n, p, q, k] = acc[()]


def convolved(x, w, stride=1, padding=0, dilation=1):
    padded = np.pad(wide(x), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    reach = [(taps - 1) * dilation + 1 for taps in w.shape[1:3]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    taken = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("npqcrs,krsc->npqk", taken, wide(w), optimize=True)
