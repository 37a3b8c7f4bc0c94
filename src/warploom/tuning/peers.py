"""What a user would run without Warploom: PyTorch, cuBLASLt, cuDNN and `torch.compile`.

Each peer gets the same operands, types and accumulation mode, and is checked before it is timed.
One that fails or disagrees leaves a note, and the others go on.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Problem
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import cublaslt
from warploom.tuning.operands import Array, Operands, input_dtype, torch_dtype
from warploom.tuning.reference import Reference, poison, reference
from warploom.tuning.timing import SPAN_US, Call, Lap, clock_for, interleave, prepare

Peer = Callable[[Operands], Array]
"""Computes the result from one set of operands, as `_arranged` gives them."""

_SCREEN_CALLS = 32
_FINALISTS = 3


@dataclass(frozen=True, slots=True)
class Peers:
    """The fastest of `laps` is the peer. Those `beside` it are reported, and never compete."""

    laps: dict[str, Lap] = field(default_factory=dict)
    beside: dict[str, Lap] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative to the reference, by norm
    notes: list[str] = field(default_factory=list)


def find_peers(
    problem: Problem,
    sets: Sequence[Operands],
    quick: bool = False,
    *,
    expected: Reference | None = None,
    warmup: int = 1,
    iterations: int | None = None,
    span_us: float = SPAN_US,
) -> Peers:
    """The problem's peers on these PyTorch operands, ready for `timing.interleave`.

    `expected` is the reference for the first set. `quick` leaves out `torch.compile`, which takes
    seconds, and all but the first few of cuBLASLt's algorithms.
    """
    peers = Peers()
    if reason := _why_no_peer(problem):
        peers.notes.append(reason)
        return peers
    expected = expected or reference(problem, sets[0])
    arranged, clock = [_arranged(problem, operands) for operands in sets], clock_for(sets[0]["d"])
    with _vendor_settings():
        for name, make in _makers(problem, arranged, quick).items():
            try:
                peer = make()
                error = _checked(problem, peer, arranged[0], expected)
                lap = prepare(
                    _calls(peer, arranged),
                    warmup=warmup,
                    iterations=iterations,
                    span_us=span_us,
                    clock=clock,
                )
            except Exception as failure:  # PyTorch and its compilers raise many kinds
                cause = str(failure).strip().partition("\n")[0] or type(failure).__name__
                peers.notes.append(f"{name} is left out: {cause}")
            else:
                (peers.beside if name == "bmm" else peers.laps)[name] = lap
                peers.errors[name] = error
    return peers


def _why_no_peer(problem: Problem) -> str | None:
    if not problem.flops:
        return "an empty problem has no peer"
    if isinstance(problem, Dot):
        return "PyTorch has no FP8 dot" if problem.a.is_fp8 else None
    if problem.epilogue:
        return "a user's epilogue function has no peer"
    return None


def _makers(
    problem: Problem, sets: Sequence[Operands], quick: bool
) -> dict[str, Callable[[], Peer]]:
    if isinstance(problem, Dot):
        return {"vecdot": lambda: _vecdot, "bmm": lambda: _bmm_dot}
    on_gpu = sets[0]["d"].is_cuda
    makers: dict[str, Callable[[], Peer]]
    if isinstance(problem, Matmul):
        eager = partial(_matmul, problem)
        makers = {"torch": lambda: eager}
        if on_gpu:
            makers["cublaslt"] = partial(_best_of_cublaslt, problem, sets, 8 if quick else 32)
    else:
        eager = partial(_convolution, problem)
        makers = {"cudnn" if on_gpu else "torch": lambda: eager}
        if on_gpu and problem.activation == "relu" and problem.out == problem.dtype:
            makers["cudnn fused"] = lambda: partial(_fused_convolution, problem)
    # A matrix product's bias alone is already fused by PyTorch; a convolution's is not.
    unfused_bias = problem.bias and isinstance(problem, Conv2d)
    if on_gpu and not quick and (problem.activation or problem.residual or unfused_bias):
        makers["torch.compile"] = partial(_compiled, eager, sets[0])
    return makers


def _calls(peer: Peer, sets: Sequence[Operands]) -> list[Call]:
    return [partial(peer, operands) for operands in sets]


def _checked(problem: Problem, peer: Peer, operands: Operands, expected: Reference) -> float:
    """The peer's error. Peers round between their steps, so only the norm is held to a limit."""
    poison(operands["d"])
    result = peer(operands)
    if isinstance(problem, Conv2d):
        result = result.permute(0, 2, 3, 1)
    error = expected.compare(result.reshape(expected.values.shape)).error
    if problem.out.is_fp8:
        limit = 0.15
    else:  # TF32, at about 3e-4, is no float32
        limit = 1e-4 if input_dtype(problem) == problem.out == f32 else 2e-2
    if not error <= limit:
        raise Error(f"its relative error is {error:.2g}, and the limit is {limit:g}.")
    return error


@contextlib.contextmanager
def _vendor_settings() -> Iterator[None]:
    import torch

    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, False, False
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


def _arranged(problem: Problem, operands: Operands) -> Operands:
    """The operands as PyTorch's users hold them. Nothing done here is timed."""
    if isinstance(problem, Dot):
        return operands
    if isinstance(problem, Conv2d):
        return {n: t.permute(0, 3, 1, 2) if t.dim() == 4 else t for n, t in operands.items()}
    if problem.batch != 1:
        return operands
    matrices = {name: t[0] if t.dim() == 3 else t for name, t in operands.items()}
    return matrices | _fp8_scales(problem, matrices) if problem.a.is_fp8 else matrices


def _fp8_scales(problem: Matmul, matrices: Operands) -> Operands:
    """Both scales, of one mode, in the order that cuBLASLt and `torch._scaled_mm` demand."""
    import torch

    if problem.scale_a == "block":
        # A's are column-major; B's run along K, in rows of whole 16 bytes.
        a, b = matrices["scale_a"], matrices["scale_b"]
        padded = torch.nn.functional.pad(b.T, (0, -len(b) % 4)).contiguous()
        return {"scale_a": a.T.contiguous().T, "scale_b": padded[:, : len(b)].T}
    by_row = "row" in (problem.scale_a, problem.scale_b)
    scales = {}
    for name, shape in ("scale_a", (problem.m, 1)), ("scale_b", (1, problem.n)):
        scale = (
            matrices[name] if name in matrices else torch.ones(1, 1, device=matrices["a"].device)
        )
        scales[name] = scale.expand(shape).contiguous() if by_row else scale[0, 0]
    return scales


def _matmul(problem: Matmul, operands: Operands) -> Array:
    import torch

    a, b, out = operands["a"], operands["b"], torch_dtype(problem.out)
    added = ("bias", "c") if problem.residual else ("bias",)
    addends = [operands[name] for name in added if name in operands]
    if problem.a.is_fp8:
        if problem.batch != 1:
            raise Error("PyTorch has no batched FP8 product.")
        fused_bias = problem.bias and problem.out != f32 and problem.scale_a != "block"
        result = torch._scaled_mm(
            a.contiguous() if problem.trans_a else a,
            b if problem.trans_b else b.T.contiguous().T,
            operands["scale_a"],
            operands["scale_b"],
            bias=addends.pop(0) if fused_bias else None,
            out_dtype=torch.bfloat16 if problem.out.is_fp8 else out,
            use_fast_accum=problem.fast_accumulate,
        )
    else:
        scales = [operands[name] for name in ("scale_a", "scale_b") if name in operands]
        plain, adding = (torch.mm, torch.addmm) if a.dim() == 2 else (torch.bmm, torch.baddbmm)
        if problem.out == f32 != problem.a:
            result = plain(a, b, out_dtype=out)
        elif addends and not scales and problem.out == problem.a:
            result = adding(addends.pop(0), a, b)
        else:
            result = plain(a, b)
        for scale in scales:
            result = result * scale
    return _finish(problem, result, addends, operands.get("c"))


def _finish(
    problem: Matmul | Conv2d, result: Array, addends: Sequence[Array] = (), c: Array = None
) -> Array:
    import torch
    from torch.nn import functional

    for addend in addends:
        result = result + addend
    if isinstance(problem, Matmul) and problem.training == "backward":
        form = "tanh" if problem.activation == "gelu_tanh" else "none"
        gelu_backward = partial(torch.ops.aten.gelu_backward, approximate=form)
        backward = torch.ops.aten.silu_backward if problem.activation == "silu" else gelu_backward
        result = backward(result, c)
    elif problem.activation == "swiglu":
        gate, value = result.chunk(2, -1)
        result = functional.silu(gate) * value
    elif problem.activation == "gelu_tanh":
        result = functional.gelu(result, approximate="tanh")
    elif problem.activation:
        result = getattr(functional, problem.activation)(result)
    return result.to(torch_dtype(problem.out))


def _compiled(eager: Peer, example: Operands) -> Peer:
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    # Tracing first leaves Dynamo only PyTorch's operators to follow, so that no graph can break.
    names = [name for name in example if name not in ("d", "z")]
    trace = make_fx(lambda *tensors: eager(dict(zip(names, tensors, strict=True))))
    graph = trace(*(example[name] for name in names))
    torch.compiler.reset()
    # Inductor's pool of workers takes longer to start than one small kernel takes to compile.
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options={"compile_threads": 1})
    return lambda operands: compiled(*(operands[name] for name in names))


def _best_of_cublaslt(problem: Matmul, sets: Sequence[Operands], most: int) -> Peer:
    if not cublaslt.fuses(problem):
        # The bare product goes to a scratch array, and PyTorch applies the activation.
        d = sets[0]["d"]
        scratch = {"d": d.new_empty(*d.shape[:-1], problem.n)}
        bare = dataclasses.replace(problem, activation=None, training=None)
        best = _best_of_cublaslt(bare, [operands | scratch for operands in sets], most)
        return lambda operands: _finish(problem, best(operands | scratch), c=operands.get("c"))
    product, clock = cublaslt.Product(problem, sets[0]), clock_for(sets[0]["d"])
    # A lap starts with a cleared L2, so one pass over a few sets is as cold as one over all.
    iterations = _SCREEN_CALLS if len(sets) > _SCREEN_CALLS else None
    laps: dict[Peer, Lap] = {}
    for algorithm in product.algorithms(most):
        peer = partial(product.run, algorithm)
        with contextlib.suppress(Error):  # the heuristic offers some that then refuse to run
            calls = _calls(peer, sets[:_SCREEN_CALLS])
            laps[peer] = prepare(calls, iterations=iterations, span_us=500, clock=clock)
    if not laps:
        raise Error("none of its algorithms ran.")
    for rounds, kept in (2, _FINALISTS), (5, 1):
        timings = interleave(laps, rounds)
        laps = {
            peer: laps[peer] for peer in sorted(laps, key=lambda p: timings[p].median_us)[:kept]
        }
    return next(iter(laps))


def _convolution(problem: Conv2d, operands: Operands) -> Array:
    import torch

    bias, addends = operands.get("bias"), [operands["c"]] if problem.residual else []
    if problem.bias and problem.out != problem.dtype:
        bias, addends = None, [operands["bias"][:, None, None], *addends]
    result = torch.conv2d(_padded(problem, operands), operands["w"], bias, *_geometry(problem))
    return _finish(problem, result, addends)


def _fused_convolution(problem: Conv2d, operands: Operands) -> Array:
    import torch

    x, w, bias = _padded(problem, operands), operands["w"], operands.get("bias")
    if problem.residual:
        return torch.cudnn_convolution_add_relu(x, w, operands["c"], 1, bias, *_geometry(problem))
    return torch.cudnn_convolution_relu(x, w, bias, *_geometry(problem))


def _geometry(problem: Conv2d) -> tuple[object, ...]:
    return problem.stride, problem.padding, problem.dilation, problem.groups


def _padded(problem: Conv2d, operands: Operands) -> Array:
    from torch.nn import functional

    below, right = problem.extra_padding
    return functional.pad(operands["x"], (0, right, 0, below)) if below or right else operands["x"]


def _vecdot(operands: Operands) -> Array:
    import torch

    return _scaled_dot(torch.linalg.vecdot(operands["a"], operands["b"]), operands)


def _bmm_dot(operands: Operands) -> Array:
    return _scaled_dot(operands["a"][:, None].bmm(operands["b"][:, :, None])[:, 0, 0], operands)


def _scaled_dot(result: Array, operands: Operands) -> Array:
    for name in ("scale_a", "scale_b"):
        if name in operands:
            result = result * operands[name]
    return result
