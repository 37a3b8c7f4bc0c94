"""Instructions that users declare, in the simulator and on the card."""

import numpy as np
from conformance import counting

import warploom as wl
from warploom import isa


def test_a_users_instruction_runs_its_ptx_and_simulates_its_meaning(conforms):
    @isa.instruction("dp4a.u32.u32 $total, $a, $b, $total;")
    def dp4a(total: isa.operand(wl.u32), a: isa.operand(wl.u8, 4), b: isa.operand(wl.u8, 4)):
        for k in wl.loops(k=4):
            total[()] += wl.cast(a[k], wl.u32) * wl.cast(b[k], wl.u32)

    @wl.kernel
    def dots(x, y, out):
        isa.launch(1, threads=32)
        lane = isa.lane_index()
        total, a, b = wl.alloc(wl.u32), wl.alloc(wl.u8, 4), wl.alloc(wl.u8, 4)
        isa.copy(a, x[lane])
        isa.copy(b, y[lane])
        total[()] = 9
        dp4a(total, a, b)
        out[lane] = total[()]

    x, y = np.random.default_rng(0).integers(0, 256, (2, 32, 4), np.uint8)
    wanted = (x.astype(np.uint32) * y).sum(1, np.uint32) + 9
    assert "dp4a" in conforms(dots, x, y, gives=[wanted], target="sm_80", dp4a=dp4a).ptx


def test_a_users_instruction_keeps_what_it_does_not_write(conforms):
    ptx = "{ .reg .pred %p; setp.gt.f32 %p, $value, 2.5; @%p mov.f32 $kept, $value; }"

    @isa.instruction(ptx)
    def keep_large(kept: isa.operand(wl.f32), value: wl.f32):
        with wl.when(value > 2.5):
            kept[()] = value

    @wl.kernel
    def filtered(x, out):
        isa.launch(1, threads=32)
        kept = wl.alloc(wl.f32)
        kept[()] = -1
        keep_large(kept, x[isa.lane_index()])
        out[isa.lane_index()] = kept[()]

    x = counting(wl.f32, 32)
    conforms(filtered, x, gives=[np.where(x > 2.5, x, np.float32(-1))], keep_large=keep_large)


def test_a_users_warp_instruction_takes_fragments(conforms):
    tile = isa.Layout([[(8, 4, "thread")], [(4, 1, "thread"), (2, 1, "register")]])
    matrix = isa.operand(wl.f16, 8, 8, space="fragment", layout=tile)
    ptx = "movmatrix.sync.aligned.m8n8.trans.b16 $dst, $src;"

    @isa.instruction(ptx, unit="warp", ptx_version=(7, 8))
    def movmatrix(dst: matrix, src: matrix):
        for i, j in wl.loops(i=8, j=8):
            dst[i, j] = src[j, i]

    @wl.kernel
    def transpose(x, out):
        isa.launch(1, threads=32)
        before, after = (wl.alloc(wl.f16, 8, 8, space="fragment") for _ in range(2))
        for i, j in isa.elements(before):
            before[i, j] = x[i, j]
        movmatrix(after, before)
        for i, j in isa.elements(after):
            out[i, j] = after[i, j]

    x = counting(wl.f16, 8, 8)
    conforms(transpose, x, gives=[x.T], target="sm_80", movmatrix=movmatrix)
