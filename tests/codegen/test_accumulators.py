"""Narrowing a wgmma's raw results needs a guard against serialisation. Other values do not."""

import pytest

import warploom as wl
from warploom import isa


@wl.kernel
def narrowed(out, steps, *, between):
    isa.launch(1, threads=128)
    a = wl.alloc(wl.bf16, 64, 64, space="shared")
    S = wl.alloc(wl.f32, 64, 64, space="fragment")
    P = wl.alloc(wl.bf16, 64, 64, space="fragment")
    for step in wl.loops(step=steps):
        isa.wgmma_fence()
        isa.wgmma(S, a, a.T, accumulate=False)
        isa.wgmma_commit()
        isa.wgmma_wait(0)
        between(S, step)
        for i, j in isa.elements(S):
            P[i, j] = S[i, j]
        for i, j in isa.elements(S):
            out[step, i, j] = P[i, j]


def untouched(S, step):
    pass


def rewritten(S, step):
    for i, j in isa.elements(S):
        S[i, j] = isa.fast_exp2(S[i, j])


def rewritten_in_halves(S, step):
    rewritten(S[:, :32], step)
    rewritten(S[:, 32:], step)


def half_rewritten(S, step):
    rewritten(S[:, :32], step)


def sometimes_rewritten(S, step):
    with wl.when(step > 0):
        rewritten(S, step)


def masked(S, step):
    for i, j in isa.elements(S):
        S[i, j] = wl.select(j < step, S[i, j], 0)


@pytest.mark.parametrize(
    ("between", "guarded"),
    [
        (untouched, True),
        (rewritten, False),
        (rewritten_in_halves, False),
        (half_rewritten, True),
        (sometimes_rewritten, True),
        (masked, True),
    ],
)
def test_only_raw_results_pay_for_the_guard(between, guarded):
    proc = narrowed.trace(wl.tensor(wl.bf16, "S", 64, 64), wl.i32, between=between)
    kernel = wl.compile(proc)
    assert ("wl::unchanged(" in kernel.cuda) == guarded
    assert guarded or "FADD" not in kernel.sass
    assert not kernel.resources.warnings
