"""`wl.explain`: from whatever names a kernel to its explanation."""

import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from warploom import dispatch, ir, runtime
from warploom.diagnosis import chips, files, measuring, programs
from warploom.diagnosis.chips import Ceilings
from warploom.diagnosis.comparison import Comparison
from warploom.diagnosis.report import Explanation
from warploom.diagnosis.subject import Subject
from warploom.errors import Error, TargetError, a_type
from warploom.isa.targets import parse_target
from warploom.lang import KernelFunction
from warploom.library import GPUS, H100, Gpu, Problem, operators
from warploom.runtime import Kernel, driver

_LEAST_US = 0.01


@dataclass(frozen=True, slots=True)
class _Setting:
    """The card to answer for, if one was named or is present, and where to time."""

    gpu: Gpu | None
    device: int | None

    def card_for(self, chip: str) -> Gpu:
        return self.gpu or chips.usual_card(chip)


def explain(
    kernel: Any,
    /,
    *arguments: Any,
    grid: int | Sequence[int] | None = None,
    block: int | Sequence[int] | None = None,
    shared_bytes: int = 0,
    target: str | None = None,
    options: Sequence[str] = (),
    gpu: str | None = None,
    measure: bool | None = None,
    **keywords: Any,
) -> Any:
    """Why `kernel` takes the time that it does on these arguments. Print the result.

    `kernel` is a `Proc`, a `Schedule`, a compiled kernel, an operator such as `wl.matmul` with its
    `keywords`, or the path of a .cu, .ptx or .cubin file, as "dot.cu" or "dot.cu:name". A file's
    launch is `grid`, `block` and the dynamic `shared_bytes`, and `options` go to the compiler. A
    `wl.tensor` of fixed sizes may stand for an array.

    With a GPU and a whole launch the kernel is timed too, on copies of its arrays. `measure=False`
    leaves the GPU alone, `measure=True` insists, and `gpu="H200"` estimates for that card.

    `wl.explain(first, second)` compares two kernels, or two results of this function.
    """
    if len(arguments) == 1 and _is_kernel(arguments[0]):
        launch: dict[str, Any] = {"grid": grid, "block": block, "shared_bytes": shared_bytes}
        same = {"target": target, "options": options, "gpu": gpu, "measure": measure, **keywords}
        return Comparison(*(explain(one, **launch, **same) for one in (kernel, *arguments)))
    if isinstance(kernel, Explanation) and not arguments:
        return kernel
    if keywords and not _is_operator(kernel):
        raise Error(f"wl.explain has no option `{next(iter(keywords))}` for this kind of kernel.")
    setting = _setting(gpu, measure, [*arguments, *keywords.values()])
    if isinstance(kernel, str | os.PathLike):
        path, name = files.split_name(os.fsdecode(kernel))
        flags = [options] if isinstance(options, str) else options
        module = files.read_module(path, _target(target, setting, whole=False), flags, name)
        subjects = [files.subject_of(module, name, arguments, grid, block, shared_bytes)]
    elif grid is not None or block is not None or shared_bytes or options:
        raise Error("a Warploom kernel has its own launch: grid, block and the like are for files.")
    else:
        subjects = _our_subjects(kernel, arguments, keywords, target, setting)
    return _explained(subjects, setting, bool(measure))


def _our_subjects(
    kernel: Any,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    target: str | None,
    setting: _Setting,
) -> list[Subject]:
    if isinstance(kernel, Problem) or _is_operator(kernel):
        gpu = setting.card_for(parse_target(target).chip if target else H100.target)
        if isinstance(kernel, Problem):
            return programs.problem_subjects(kernel, gpu)
        return programs.call_subjects(kernel, arguments, keywords, gpu)
    if isinstance(kernel, KernelFunction):
        kernel = kernel.trace(*arguments)
    if _is_schedule(kernel):
        kernel = kernel.proc
    if isinstance(kernel, ir.Proc):
        kernel = runtime.compile(kernel, _target(target, setting, whole=True))
    if not isinstance(kernel, Kernel):
        raise Error(
            f"cannot explain {a_type(kernel)}. Pass a Proc, a Schedule, a compiled "
            "kernel, an operator such as wl.matmul, or the path of a .cu, .ptx or .cubin file."
        )
    return [programs.kernel_subject(kernel, arguments)]


def _explained(subjects: Sequence[Subject], setting: _Setting, insist: bool) -> Explanation:
    """That of the longest of a call's launches, which holds the others'."""
    device, first = setting.device, subjects[0]
    if device is None or first.load is None:
        if insist:
            raise Error(f"cannot time {first.label} without its grid, block and arguments.")
        limits = Ceilings.typical(setting.card_for(first.chip))
        return _longest([Explanation(subject, limits) for subject in subjects])
    uses_tensor_cores = any(subject.uses_tensor_cores for subject in subjects)
    limits = measuring.card_limits(device, uses_tensor_cores)
    explanations = [Explanation(subject, limits) for subject in subjects]
    try:
        for subject, one in zip(subjects, explanations, strict=True):
            measuring.refuse_overruns(subject, one._model.work.regions)
        # A launch may need those before it to have run, so its time is what it adds to theirs.
        ends = [measuring.time_us(subjects[: n + 1], device) for n in range(len(subjects))]
    except Error as error:
        if insist:
            raise
        longest = _longest(explanations)
        longest._notes.append(f"not timed: {error}")
        return longest
    for one, (start, end) in zip(explanations, itertools.pairwise([0.0, *ends]), strict=True):
        one.measured_us = max(end - start, _LEAST_US)
    return _longest(explanations)


def _longest(explanations: Sequence[Explanation]) -> Explanation:
    def time_us(one: Explanation) -> float:
        # Untimed, a kernel that data steers may be a fallback that leaves at once.
        may_leave = one.doubts and not one._model.subject.uses_tensor_cores
        return one.measured_us or (0.0 if may_leave else one._estimate.us)

    longest = max(explanations, key=time_us)
    longest._others = [one for one in explanations if one is not longest]
    return longest


def _setting(gpu: str | None, measure: bool | None, values: Sequence[Any]) -> _Setting:
    if gpu is not None:
        if not isinstance(gpu, str) or gpu.upper() not in GPUS:
            raise Error(f"{gpu!r} is not a known card. Choose from {', '.join(GPUS)}.")
        if measure:
            raise Error("a named card is only estimated for. To measure, leave its name out.")
        return _Setting(GPUS[gpu.upper()], None)
    if not runtime.device_count():
        if measure:
            raise Error(f"cannot measure: {driver.fault()}")
        return _Setting(None, None)
    described = [runtime.describe(value) for value in values if hasattr(value, "__dlpack__")]
    devices = [array.device for array in described if array.device is not None]
    device = devices[0] if devices else driver.current_device() or 0
    card = dispatch.gpu_at(device)
    try:
        chips.chip_for(card.capability)
    except TargetError as error:
        known = ", ".join(name for name, gpu in GPUS.items() if chips.is_known(gpu))
        advice = f"Name a card to estimate for instead of the {card.name}: {known}."
        raise TargetError(f"{error} {advice}") from None
    return _Setting(card, None if measure is False else device)


def _target(target: str | None, setting: _Setting, whole: bool) -> str:
    if target is None:
        return (setting.gpu or H100).target
    return target if whole else parse_target(target).chip


def _is_operator(kernel: Any) -> bool:
    package = kernel.__module__.rpartition(".")[0] if isinstance(kernel, FunctionType) else None
    return any(package == operator.package for operator in operators().values())


def _is_schedule(value: Any) -> bool:
    # Whoever holds a Schedule has imported its package, which is slow to load.
    return isinstance(value, getattr(sys.modules.get("warploom.schedule"), "Schedule", ()))


def _is_kernel(value: Any) -> bool:
    kinds = str | os.PathLike | Explanation | ir.Proc | Kernel | Problem
    return isinstance(value, kinds) or _is_schedule(value)
