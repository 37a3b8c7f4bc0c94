"""`wt.attention` under autograd, autocast and the compiler."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import warploom as wl
import warploom.torch as wt

OPS = torch.ops.warploom


def leaves(device, *shapes, dtype=torch.bfloat16):
    """Stored as [batch, tokens, heads, width]."""
    stored = [torch.randn(b, tokens, heads, width) for b, heads, tokens, width in shapes]
    return [x.to(device, dtype).transpose(1, 2).requires_grad_() for x in stored]


def plain(q, k, v, causal=False, window=(None, None), softcap=None, mask=None, sinks=None):
    """The formula, in the operands' type. It gives the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    queries, keys = scores.shape[-2:]
    ahead = (torch.arange(keys) - torch.arange(queries)[:, None] - keys + queries).to(q.device)
    for sign, side in zip((-1, 1), (window[0], 0 if causal else window[1]), strict=True):
        scores = scores if side is None else scores.where(sign * ahead <= side, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)
    return weights[..., :keys] @ v, scores.logsumexp(-1)


def assert_as_accurate_as_the_formula(inputs, uses_lse=False, **options):
    """At most twice its error against float64, and one rounding."""
    q, v = inputs[0], inputs[2]
    grads = torch.randn(*q.shape[:3], v.shape[3]).to(q), torch.randn(q.shape[:3]).to(q)

    def results(function, dtype, **more):
        given = [x.detach().to(dtype).requires_grad_() for x in inputs]
        sinks = dict(zip(["sinks"], given[3:], strict=False))
        outputs = function(*given[:3], **sinks, **options, **more)[: 1 + uses_lse]
        seeds = [grad.to(output) for grad, output in zip(grads, outputs, strict=False)]
        return outputs[0].detach(), *torch.autograd.grad(outputs, given, seeds)

    ours = results(wt.attention, q.dtype, return_lse=True)
    for found, theirs, exact in zip(
        ours, results(plain, q.dtype), results(plain, torch.float64), strict=True
    ):
        rounding = torch.finfo(q.dtype).eps * exact.abs().max()
        assert (found - exact).abs().max() <= 2 * (theirs - exact).abs().max() + rounding


@pytest.mark.parametrize(
    "options, dtype",
    [
        ({}, torch.bfloat16),
        ({"causal": True}, torch.float16),
        ({"window": (20, 7), "softcap": 2.0}, torch.bfloat16),
    ],
    ids=str,
)
def test_gradients_are_as_accurate_as_the_formulas(device, options, dtype):
    inputs = leaves(device, (1, 2, 150, 64), (1, 1, 140, 64), (1, 1, 140, 64), dtype=dtype)
    assert_as_accurate_as_the_formula(inputs, **options)


def test_sinks_and_the_log_sum_exp_have_gradients(device):
    sinks = torch.tensor([3.0, -1.0], device=device)
    inputs = leaves(device, *[(2, 2, 50, 32)] * 3)
    assert_as_accurate_as_the_formula([*inputs, sinks], uses_lse=True, causal=True)


def test_a_mask_may_hide_all_of_a_row_or_its_start(device):
    mask = torch.rand(1, 1, 20, 300, device=device) < 0.8
    mask[..., 3, :] = mask[..., 5, :256] = False
    inputs = leaves(device, (1, 1, 20, 32), *[(1, 1, 300, 32)] * 2)
    assert_as_accurate_as_the_formula(inputs, mask=mask)


def test_packed_sequences_get_the_gradients_that_each_would_alone(device):
    q, k, v = (x[0].transpose(0, 1) for x in leaves(device, *[(1, 2, 200, 32)] * 3))
    edges, grad = [0, 140, 140, 200], torch.randn_like(q)
    offsets = torch.tensor(edges, device=device)
    packed = wt.attention(q, k, v, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    alone = [
        wt.attention(*(x[None, start:end].transpose(1, 2) for x in (q, k, v)), causal=True)
        for start, end in itertools.pairwise(edges)
    ]

    found = torch.autograd.grad(packed, (q, k, v), grad)

    wanted = torch.autograd.grad(torch.cat(alone, 2)[0].transpose(0, 1), (q, k, v), grad)
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["attention", "attention_and_lse"])
def test_opcheck_passes(device, name):
    inputs = leaves(device, (1, 2, 9, 32), *[(1, 1, 12, 32)] * 2)
    torch.library.opcheck(getattr(OPS, name).default, inputs, {"causal": True})


@pytest.mark.parametrize("function", [wl.attention, wt.attention])
def test_a_compiled_call_gives_the_same_bits(device, function):
    def loss(q, k, v):
        return function(q, k, v, causal=True, window=[4, None]).float().sum()

    inputs = leaves(device, *[(1, 2, 9, 32)] * 3)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    found, wanted = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss))
    assert all(map(torch.equal, found, wanted))


def test_autocast_narrows_the_operands(device):
    inputs = leaves(device, *[(1, 1, 9, 32)] * 3, dtype=torch.float32)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        out = wt.attention(*inputs)
    assert torch.equal(out, wt.attention(*(x.bfloat16() for x in inputs)))
    assert [x.dtype for x in torch.autograd.grad(out.sum(), inputs)] == [torch.float32] * 3


def test_only_the_visible_pairs_are_counted(device):
    inputs = leaves(device, *[(1, 2, 9, 32)] * 3)
    with FlopCounterMode(display=False) as counter:
        wt.attention(*inputs, causal=True).sum().backward()
    assert counter.get_total_flops() == 2 * 45 * 32 * 2 * (2 + 5)


def test_what_has_no_gradient_is_refused(device):
    q, k, v = leaves(device, *[(1, 1, 9, 32)] * 3)
    mask = torch.zeros(9, 9, device=device, requires_grad=True)
    with pytest.raises(wl.Error, match="no gradient for its `mask`"):
        wt.attention(q, k, v, mask=mask).sum().backward()
    with pytest.raises(wl.Error, match="no gradient for a cache"):
        wt.attention(q, k, v, cache_seqlens=torch.tensor([5], device=device)).sum().backward()
    (dq,) = torch.autograd.grad(wt.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(wl.Error, match="no second derivative"):
        dq.sum().backward()
