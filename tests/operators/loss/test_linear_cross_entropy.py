"""The fused loss against PyTorch's, and its kernel on bad targets."""

from dataclasses import replace

import numpy as np
import pytest
from plans import Memory, check, everywhere, filled

import warploom as wl
from warploom.library import H100, Config, families
from warploom.library.reference import reference
from warploom.operators.loss.fused.problem import LinearLoss
from warploom.operators.loss.problem import CrossEntropy
from warploom.tuning.operands import host_operands

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warploom.torch")
F = torch.nn.functional

from exact import device, problems, seeded  # noqa: E402, F401

from warploom.operators.loss import torch_op  # noqa: E402


def plain(x, weight, target, **options):
    logits = F.linear(x, weight).float().flatten(0, -2)
    loss = F.cross_entropy(logits, target.flatten().long(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def operands(device, *leading, features=16, classes=75, dtype=torch.float32):  # noqa: F811
    x = torch.randn(*leading, features, device=device, dtype=dtype)
    weight = torch.randn(classes, features, device=device, dtype=dtype) / features**0.5
    target = torch.randint(classes, leading, device=device)
    target.view(-1)[::3] = -100
    return x.requires_grad_(), weight.requires_grad_(), target


def with_gradients(function, x, weight, target, factor=2.5, **options):
    loss = function(x, weight, target, **options)
    slope = factor * torch.linspace(1, 2, loss.numel(), device=x.device).view(loss.shape)
    return loss, *torch.autograd.grad(loss, [t for t in (x, weight) if t.requires_grad], slope)


def assert_like_pytorch(inputs, function=None, tolerance=2e-5, **options):
    found = with_gradients(function or wt.linear_cross_entropy, *inputs, **options)
    for ours, theirs in zip(found, with_gradients(plain, *inputs, **options), strict=True):
        size = float(theirs.detach().abs().nan_to_num().max()) if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, atol=tolerance * size, rtol=0, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_and_its_gradients_are_pytorchs(device, reduction):  # noqa: F811
    assert_like_pytorch(operands(device, 2, 7), reduction=reduction)


def test_the_logits_exist_a_piece_at_a_time(device, problems, monkeypatch):  # noqa: F811
    monkeypatch.setattr(torch_op, "_LEAST_ROWS", 128)
    assert_like_pytorch(operands(device, 300))
    assert [p.rows for p in problems if isinstance(p, CrossEntropy)] == [128, 128, 44]


@pytest.mark.parametrize("rows", [0, 4])
def test_no_target_that_counts_gives_nan_and_zero_gradients(device, rows):  # noqa: F811
    x, weight, target = operands(device, rows)
    assert_like_pytorch((x, weight, target.fill_(7).int()), ignore_index=7)


def test_a_frozen_weight_costs_no_product(device, problems):  # noqa: F811
    x, weight, target = operands(device, 5)
    assert_like_pytorch((x, weight.detach(), target))
    assert [problem.op for problem in problems] == ["matmul", "cross_entropy", "matmul", "dot"]


def test_float16_gradients_survive_a_loss_scale(device):  # noqa: F811
    inputs = operands(device, 6, classes=2000, dtype=torch.float16)
    assert_like_pytorch(inputs, tolerance=4e-3, factor=4096.0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_bfloat16_takes_no_pass_over_the_logits(device, reduction, problems, monkeypatch):  # noqa: F811
    monkeypatch.setattr(torch_op, "_LEAST_ROWS", 128)
    inputs = operands(device, 140, dtype=torch.bfloat16)
    assert_like_pytorch(inputs, tolerance=2e-2, reduction=reduction)
    assert {problem.op for problem in problems} - {"dot"} == {"linear_loss", "matmul"}


def test_bfloat16_logits_may_lie_any_distance_apart(device):  # noqa: F811
    # Each row's logits are one column of the weight, times its gain: far below or above 0, far
    # above the target's, or with the target's far above the rest.
    weight = torch.randint(-4, 5, (300, 8), device=device).bfloat16()
    weight[:, 0] += 100
    weight[7] = weight.amax(0) + 2
    gains = torch.tensor([-1, 1, 4, 16, 2.0**40, 8, -64, 2.0**20], device=device)
    x = torch.eye(8, device=device)[[0, 0, 2, 3, 4, 5, 6, 7]] * gains[:, None]
    target = torch.tensor([3, 299, 0, 256, 9, 7, 7, -100], device=device)
    x, weight = x.bfloat16().requires_grad_(), weight.requires_grad_()

    found = with_gradients(wt.linear_cross_entropy, x, weight, target, reduction="none")

    def exact(x, weight, target):
        return F.cross_entropy(x @ weight.T, target, reduction="none")

    loss, dx, dweight = with_gradients(exact, x.double(), weight.double(), target)
    torch.testing.assert_close(found[0].double(), loss, rtol=1e-5, atol=1e-6)
    assert ((found[1] - dx).abs() <= 2**-5 * weight.abs().amax(0)).all()
    assert ((found[2] - dweight).abs() <= 2**-6 * dweight.abs().amax(0)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 262208])
def test_a_whole_vocabulary_in_less_memory_than_its_logits(classes):
    inputs = operands("cuda", 4096, features=256, classes=classes, dtype=torch.bfloat16)
    assert_like_pytorch(inputs, tolerance=2e-2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(wt.linear_cross_entropy, *inputs)
    assert torch.cuda.max_memory_allocated() - before < 4096 * classes


def test_it_compiles_and_follows_autocast(device):  # noqa: F811
    compiled = torch.compile(wt.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    assert_like_pytorch(operands(device, 6), compiled)
    with torch.autocast(device, torch.bfloat16):
        assert_like_pytorch(operands(device, 6), tolerance=2e-2)


@pytest.mark.parametrize("bad", [-1, 75, 2**32 + 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_target_out_of_range_is_refused_or_nan(device, bad, dtype):  # noqa: F811
    x, weight, target = operands(device, 4, dtype=dtype)
    target[1] = bad
    if device == "cpu":
        with pytest.raises(wl.Error, match="neither a class, 0 to 74"):
            wt.linear_cross_entropy(x, weight, target)
    else:
        results = with_gradients(wt.linear_cross_entropy, x, weight, target)
        assert all(result.isnan().any() for result in results)


def test_the_kernel_makes_only_a_bad_targets_row_nan():
    problem = CrossEntropy(3, 64, backward=True, unused=4)
    named = problem.operands()
    plan = families.plan(problem, families.candidates(problem, H100)[0], named, H100)
    memory = filled(problem, named, plan)
    memory[named["target"]][...] = 60, 5, -7
    memory[named["x"]][:, 60:] = np.nan
    memory.run(plan.steps, "sim")
    assert np.isnan(memory[named["loss"]]).tolist() == [True, False, True]
    assert np.isnan(memory[named["dx"]].astype(float)).any(1).tolist() == [True, False, True]


@everywhere
@pytest.mark.parametrize("choice", [0, 1])
def test_a_block_takes_the_loss_of_several_tiles(place, choice):
    problem, gpu = LinearLoss(130, 600, 8, backward=True), replace(H100, sms=2)
    check(problem, families.candidates(problem, gpu)[choice], place, gpu)


@everywhere
def test_a_long_row_lies_in_a_cluster(place):
    problem = CrossEntropy(2, 50304, backward=True, unused=47)
    check(problem, families.candidates(problem, H100)[0], place)


def test_a_cluster_may_overwrite_its_logits():
    problem = CrossEntropy(2, 4096, backward=True)
    given = host_operands(problem)
    given["target"][...] = 5, 4000
    expected = reference(problem, given)
    config = Config.of("rows", tile_n=2048, threads=64, cluster=2)
    named = problem.operands() | {"dx": problem.operands()["x"]}
    plan = families.plan(problem, config, named, H100)
    memory = Memory(named.values())
    for name in "x", "target", "scale":
        memory[named[name]][...] = given[name]
    memory.run(plan.steps, "sim")
    assert expected["dx"].compare(memory[named["x"]]).fault is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, t: (x, w.T, t), r"`weight` has shape \(16, 75\)"),
        (lambda x, w, t: (x, w, t[1:]), r"`target` must have \(4,\)"),
        (lambda x, w, t: (x, w, t.float()), "int32 or int64"),
        (lambda x, w, t: (x.half(), w, t), "`x` is torch.float16"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    with pytest.raises(wl.Error, match=message):
        wt.linear_cross_entropy(*change(*operands("cpu", 4)))
