import math

import numpy as np
import pytest
import torch
from exact import BF16, E4M3, F32

import warploom as wl
from warploom.calls import programs


def t(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def scale(*shape):
    return t(*shape, dtype=F32)


def fp8(**options):
    return wl.matmul(t(256, 256, dtype=E4M3), t(256, 256, dtype=E4M3), **options)


def mm(**options):
    return wl.matmul(t(4, 8), t(8, 6), **options)


def conv(**options):
    return wl.conv2d(t(1, 4, 5, 5), t(6, 4, 3, 3), **options)


SQUARE = t(8, 8)
READ_ONLY = np.broadcast_to(np.zeros((4, 4), np.float32), (4, 4))

REFUSALS = {
    "inner sizes, 8 and 7, differ": lambda: wl.matmul(t(4, 8), t(7, 6)),
    r"`x` of shape \(4, 8\) by `weight` of shape \(8, 6\)": lambda: wl.linear(t(4, 8), t(8, 6)),
    "batch dimensions do not broadcast": lambda: wl.matmul(t(2, 4, 8), t(3, 8, 6)),
    "`a` has no dimensions": lambda: wl.matmul(t(), t(4)),
    r"a linear layer's is \[out, in\]": lambda: wl.linear(t(4, 8), t(2, 6, 8)),
    "`b` is a list, not an array": lambda: wl.matmul(t(1, 1), [[1.0]]),
    "`b` is a NoneType, not an array": lambda: wl.matmul(t(1, 1), None),
    "`a`: the element type float64": lambda: wl.matmul(np.ones((2, 2)), np.ones((2, 2))),
    "`a`: the element type int32 is not": lambda: wl.matmul(t(2, dtype=torch.int32), t(2)),
    "different types, bfloat16 and float32": lambda: wl.matmul(t(2, 2), scale(2, 2)),
    "`a` is a sparse": lambda: wl.matmul(scale(2, 2).to_sparse(), scale(2, 2)),
    "`a` is on meta": lambda: wl.matmul(t(2, 2).to("meta"), t(2, 2)),
    "each of the 6 columns": lambda: mm(bias=t(4)),
    "any other addend as `c`": lambda: mm(bias=t(4, 6)),
    r"`c` has shape \(6, 4\)": lambda: mm(c=t(6, 4), beta=1),
    "no `c` for it to multiply": lambda: mm(beta=1),
    "`alpha` must be a Python number": lambda: mm(alpha=scale()),
    "activation='tanh' is not one of": lambda: mm(activation="tanh"),
    r"activation=\['relu'\] is not one of": lambda: mm(activation=["relu"]),
    "n=7 is odd": lambda: wl.matmul(t(4, 8), t(8, 7), activation="swiglu"),
    "`out_dtype`: the element type float64": lambda: mm(out_dtype=torch.float64),
    "`out_dtype`: the element type int32": lambda: mm(out_dtype=wl.i32),
    "`out_dtype` asks for float32": lambda: mm(out=t(4, 6), out_dtype=F32),
    r"the result has shape \(4, 6\)": lambda: mm(out=t(6, 4)),
    "several of its elements at one address": lambda: mm(out=t(1, 6).expand(4, 6)),
    "`out` overlaps `a`": lambda: wl.matmul(SQUARE, t(8, 8), out=SQUARE),
    "`out` overlaps `c`": lambda: wl.matmul(t(8, 8), t(8, 8), c=SQUARE.T, beta=1, out=SQUARE),
    "`out` overlaps `bias`": lambda: wl.linear(t(8, 8), t(8, 8), SQUARE[3], out=SQUARE),
    "`out` is read-only": lambda: wl.matmul(READ_ONLY.copy(), READ_ONLY.copy(), out=READ_ONLY),
    "axis is never guessed": lambda: fp8(scale_a=scale(256)),
    r"`scale_a` has shape \(1, 256\)": lambda: fp8(scale_a=scale(1, 256)),
    r"`scale_b` has shape \(256, 1\)": lambda: fp8(scale_b=scale(256, 1)),
    r"`scale_a` has shape \(2, 256, 1\)": lambda: fp8(scale_a=scale(2, 256, 1)),
    "block scales come in pairs": lambda: fp8(scale_a=scale(256, 2), scale_b=scale(1, 256)),
    "scales are float32": lambda: fp8(scale_a=t(1)),
    "block scales need FP8": lambda: wl.matmul(
        t(4, 256), t(256, 4), scale_a=scale(4, 2), scale_b=scale(2, 1)
    ),
    "cannot branch on a value": lambda: mm(epilogue=lambda x: x if x > 0 else 0),
    "cannot be passed to math": lambda: mm(epilogue=lambda x: math.exp(x)),
    "it raised TypeError": lambda: mm(epilogue=lambda x: torch.relu(x)),
    "must return one number": lambda: mm(epilogue=lambda x: (x, x)),
    "must be a function": lambda: mm(epilogue="2 * x"),
    "nothing but its argument": lambda: mm(epilogue=lambda x: x + wl.isa.thread_index()),
    "must share": lambda: wl.dot(t(4, 8), t(4, 1)),
    r"\(4, 8\) and \(3, 8\), do not broadcast": lambda: wl.dot(t(4, 8), t(3, 8)),
    r"`scale_y` has shape \(8,\)": lambda: wl.dot(t(4, 8), t(4, 8), scale_y=scale(8)),
    r"takes \[N, C, H, W\] or": lambda: wl.conv2d(t(5, 5), t(6, 4, 3, 3)),
    "has 4 channels": lambda: conv(groups=2),
    "`groups` must be a positive": lambda: conv(groups=0),
    "groups=4 must divide": lambda: wl.conv2d(t(1, 4, 5, 5), t(6, 1, 3, 3), groups=4),
    "does not fit in an input": lambda: conv(dilation=3),
    "stride=0 is outside": lambda: conv(stride=0),
    "padding=-1 is outside": lambda: conv(padding=-1),
    "`stride` must be an integer or a pair": lambda: conv(stride=1.5),
    "'same' needs a stride of 1": lambda: conv(stride=2, padding="same"),
    "not 'full'": lambda: conv(padding="full"),
    "each of the 6 output channels": lambda: conv(bias=t(4)),
    "`residual` has shape": lambda: conv(residual=t(1, 6, 5, 5)),
    "`weight` is float32": lambda: wl.conv2d(t(1, 4, 5, 5), scale(6, 4, 3, 3)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_call_is_refused_with_its_cause(message):
    with pytest.raises(wl.Error, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(
    "a, b, unit",
    [
        (t(1, 1).expand(4096, 4096), t(1, 1).expand(4096, 4096), "multiply-adds"),
        (t(1, 1).expand(1 << 14, 1), t(1, 1).expand(1, 1 << 14), "bytes of operands"),
        (t(300, 1, 2, 2), t(300, 2, 2), "launches"),
    ],
    ids=["products", "bytes", "launches"],
)
def test_a_large_call_on_host_arrays_is_refused_before_any_work(a, b, unit, monkeypatch):
    monkeypatch.setattr(programs.dispatch, "serve", None)
    with pytest.raises(wl.SimulationError, match=f"{unit} a call.*Move the arrays to a GPU"):
        wl.matmul(a, b)
