"""What a user would run without Warploom: PyTorch, cuBLASLt, cuDNN and `torch.compile`.

Each gets the same operands, types and accumulation mode, and is checked before it is timed.
One that fails or disagrees leaves a note, and the others go on.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Problem, operator_of
from warploom.library.baseline import Baseline, Run
from warploom.library.reference import Operands, Reference, poison, reference
from warploom.tuning.timing import SPAN_US, Call, Lap, clock_for, interleave, prepare

_SCREEN_CALLS = 32
_FINALISTS = 3


@dataclass(frozen=True, slots=True)
class Baselines:
    """The fastest of `laps` is the peer. Those `beside` it are reported, and never compete.

    Both are chained. `apart` has the same baselines with a kernel between calls, if that was asked.
    """

    laps: dict[str, Lap] = field(default_factory=dict)
    beside: dict[str, Lap] = field(default_factory=dict)
    apart: dict[str, Lap] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative to the reference, by norm
    notes: list[str] = field(default_factory=list)


def find_baselines(
    problem: Problem,
    sets: Sequence[Operands],
    quick: bool = False,
    *,
    expected: Reference | None = None,
    warmup: int = 1,
    iterations: int | None = None,
    span_us: float = SPAN_US,
    apart: bool = False,
) -> Baselines:
    """The problem's baselines on these PyTorch operands, ready for `timing.interleave`.

    `expected` is the reference for the first set. `quick` leaves out `torch.compile`, which takes
    seconds, and all but the first few of a library's algorithms.
    """
    baselines = Baselines()
    example = next(iter(sets[0].values()))
    try:
        if not problem.flops:
            raise Error("an empty problem has no baseline")
        declared = operator_of(problem).part("baselines")(problem, example.is_cuda)
    except Error as error:
        return Baselines(notes=[str(error)])
    expected = expected or reference(problem, sets[0])
    lap_of = partial(prepare, warmup=warmup, iterations=iterations, span_us=span_us)
    with _vendor_settings():
        for name, baseline in declared.items():
            if baseline.compiled and (quick or not example.is_cuda):
                continue
            try:
                arranged = [baseline.arrange(operands) for operands in sets]
                run = _run_of(problem, baseline, arranged, quick)
                baselines.errors[name] = _checked(problem, run, arranged[0], expected)
                lap = lap_of(_calls(run, arranged), clock=clock_for(example))
                if apart:
                    clock = clock_for(example, "apart")
                    baselines.apart[name] = lap_of(_calls(run, arranged), clock=clock)
            except Exception as failure:  # PyTorch and its compilers raise many kinds
                cause = str(failure).strip().partition("\n")[0] or type(failure).__name__
                baselines.notes.append(f"{name} is left out: {cause}")
            else:
                (baselines.laps if baseline.competes else baselines.beside)[name] = lap
    return baselines


def _run_of(problem: Problem, baseline: Baseline, sets: Sequence[Operands], quick: bool) -> Run:
    if baseline.algorithms:
        return _fastest(baseline.algorithms(sets[0], 8 if quick else 32), sets)
    assert baseline.run is not None
    return _compiled(problem, baseline.run, sets[0]) if baseline.compiled else baseline.run


def _calls(run: Run, sets: Sequence[Operands]) -> list[Call]:
    return [partial(run, operands) for operands in sets]


def _checked(problem: Problem, run: Run, operands: Operands, expected: Reference) -> float:
    """The baseline's error. It may round between its steps, so only the norm is held to a limit."""
    for name in expected.keys() & operands.keys():
        poison(operands[name])
    results, stored, worst = run(operands), problem.operands(), 0.0
    if not isinstance(results, dict):
        results = {problem.first_output: results}
    for name, result in results.items():
        error = expected[name].compare(result.reshape(stored[name].shape)).error
        if stored[name].dtype.is_fp8:
            limit = 0.15
        else:  # TF32, at about 3e-4, is no float32
            limit = 1e-4 if set(problem.dtypes) == {f32} else 2e-2
        if not error <= limit:
            raise Error(f"its relative error is {error:.2g}, and the limit is {limit:g}.")
        worst = max(worst, error)
    return worst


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


def _compiled(problem: Problem, eager: Run, example: Operands) -> Run:
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    # Tracing first leaves Dynamo only PyTorch's operators to follow, so that no graph can break.
    names = [name for name in example if name not in problem.outputs]
    trace = make_fx(lambda *tensors: eager(dict(zip(names, tensors, strict=True))))
    graph = trace(*(example[name] for name in names))
    torch.compiler.reset()
    # Inductor's pool of workers takes longer to start than one small kernel takes to compile.
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options={"compile_threads": 1})
    return lambda operands: compiled(*(operands[name] for name in names))


def _fastest(algorithms: Sequence[Run], sets: Sequence[Operands]) -> Run:
    clock = clock_for(next(iter(sets[0].values())))
    # A lap starts with a cleared L2, so one pass over a few sets is as cold as one over all.
    iterations = _SCREEN_CALLS if len(sets) > _SCREEN_CALLS else None
    laps: dict[Run, Lap] = {}
    for run in algorithms:
        with contextlib.suppress(Error):  # a heuristic offers some that then refuse to run
            calls = _calls(run, sets[:_SCREEN_CALLS])
            laps[run] = prepare(calls, iterations=iterations, span_us=500, clock=clock)
    if not laps:
        raise Error("none of its algorithms ran.")
    for rounds, kept in (2, _FINALISTS), (5, 1):
        timings = interleave(laps, rounds)
        laps = {run: laps[run] for run in sorted(laps, key=lambda r: timings[r].median_us)[:kept]}
    return next(iter(laps))
