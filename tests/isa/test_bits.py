"""Ballots, bit operations and packed arithmetic, in the simulator and on the card."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import isa

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN and overflow


def on_words(*functions):
    @wl.kernel
    def each(x, out):
        isa.launch(1, threads=x.shape[1])
        i = isa.thread_index()
        for n, function in enumerate(functions):
            out[n, i] = function(x[0, i], x[1, i], x[2, i])

    return each


def test_a_ballot_ranks_the_lanes_that_agree(conforms):
    def rank(a, b, c):
        earlier = (wl.cast(1, wl.u32) << isa.lane_index()) - 1
        return isa.popcount(isa.ballot(a < b) & earlier)

    x = np.random.default_rng(0).integers(0, 2**32, (3, 96), np.uint32)
    holds = (x[0] < x[1]).reshape(3, 32)
    votes = (holds << np.arange(32)).sum(1).repeat(32)
    wanted = np.uint32([votes, (holds.cumsum(1) - holds).ravel()])
    conforms(on_words(lambda a, b, c: isa.ballot(a < b), rank), x, gives=[wanted], target="sm_80")


def test_lop3_and_prmt(conforms):
    def permuted(low, high, selector):
        source = (high << 32 | low).to_bytes(8, "little")
        nibbles = [selector >> 4 * place & 15 for place in range(4)]
        chosen = [255 * (source[n - 8] >> 7) if n >= 8 else source[n] for n in nibbles]
        return int.from_bytes(bytes(chosen), "little")

    x = a, b, c = np.random.default_rng(0).integers(0, 2**32, (3, 64), np.uint32)
    kernel = on_words(
        lambda a, b, c: isa.lop3(a, b, c, (0xF0 & 0xCC) | 0xAA),
        lambda a, b, c: isa.lop3(a, 0xF00F000F, c, (0xF0 ^ 0xAA) & ~0xCC),
        isa.prmt,
    )
    bytes_picked = [permuted(*column) for column in x.T.tolist()]
    wanted = np.uint32([a & b | c, (a ^ c) & 0x0FF0FFF0, bytes_picked])
    conforms(kernel, x, gives=[wanted], target="sm_80")


def exact_fma(a, b, c, dtype):
    """Rounds once, by arithmetic on fractions."""
    a, b, c = float(a), float(b), float(c)
    if not math.isfinite(a * b + c) or a * b + c == 0:
        return a * b + c
    total, info = Fraction(a) * Fraction(b) + Fraction(c), ml_dtypes.finfo(dtype.numpy)
    exponent = math.frexp(total)[1] - 1
    exponent -= Fraction(2) ** exponent > abs(total)
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return math.copysign(round(total / step) * step, total)


@pytest.mark.parametrize(("pair", "dtype"), [(isa.f16x2, wl.f16), (isa.bf16x2, wl.bf16)], ids=str)
def test_packed_arithmetic_rounds_each_half_once(conforms, pair, dtype):
    random = np.random.default_rng(0)
    x = random.integers(0, 2**16, (3, 512), np.uint16).view(dtype.numpy)
    x[:, :256] = random.standard_normal((3, 256))
    x[:, :4] = [[1.0625, 0, math.inf, math.nan], [1.0625, -1, 1, 1], [1e-30, -0.0, -math.inf, 1]]
    kernel = on_words(
        lambda a, b, c: pair.add(a, b),
        lambda a, b, c: pair.sub(a, b),
        lambda a, b, c: pair.mul(a, b),
        pair.fma,
        lambda a, b, c: pair.maximum(a, b),
        lambda a, b, c: pair.minimum(a, b),
        lambda a, b, c: pair.pack(*pair.unpack(a)[::-1]),
    )
    a, b, c = x
    ones = np.ones_like(a)
    operands = [(a, ones, b), (b, -ones, a), (a, b, -0.0 * ones), (a, b, c)]
    rows = [[exact_fma(*each, dtype) for each in zip(*row, strict=True)] for row in operands]
    rows += [np.maximum(a, b), np.minimum(a, b), a.reshape(-1, 2)[:, ::-1].ravel()]
    wanted = np.float32(rows).astype(dtype.numpy)
    wanted.view(np.uint16)[wanted != wanted] = 0x7FFF
    conforms(kernel, x.view(np.uint32), gives=[wanted.view(np.uint32)], target="sm_80")


def test_two_instructions_turn_two_nibbles_into_floats(conforms):
    def unpacked(word, b, c):
        biased = isa.lop3(word, 0x000F000F, 0x43004300, (0xF0 & 0xCC) | 0xAA)  # 128 + nibble
        return isa.bf16x2.sub(biased, isa.bf16x2.pack(136, 136))

    x = np.random.default_rng(0).integers(0, 2**32, (3, 32), np.uint32)
    wanted = (np.float32(x[:1].view(np.uint16) & 15) - 8).astype(wl.bf16.numpy)
    conforms(on_words(unpacked), x, gives=[wanted.view(np.uint32)])


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda a, b, c: isa.ballot(a), "takes a comparison"),
        (lambda a, b, c: isa.f16x2.add(a, 1.5), "takes 32-bit words"),
        (lambda a, b, c: isa.lop3(a, b, c, a), "is fixed"),
        (lambda a, b, c: isa.lop3(a, b, c, 256), "from 0 to 0xFF"),
    ],
)
def test_misuse_is_refused(use, cause):
    with pytest.raises(wl.Error, match=cause):
        on_words(use).trace(wl.tensor(wl.u32, 3, 32), wl.tensor(wl.u32, 1, 32))
