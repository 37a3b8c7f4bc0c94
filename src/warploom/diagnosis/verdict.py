"""Ranking the causes of a kernel's time.

A fault is worth the time that mending it would save. What is left with every fault mended belongs
to the resource that then sets the floor. That limit comes first unless a fault is worth enough.
"""

from dataclasses import dataclass

from warploom.diagnosis.model import FAULTS, Estimate, TimeModel

_LEADS, _IS_LISTED = 0.2, 0.05  # a fault's share of the time
_LAUNCH_LEADS = 0.4
_TOLERANCE = 1.75  # measured over estimated time, or the reverse, past which the model is wrong
_LIMITS = {
    "memory": "bandwidth",
    "l2": "L2 bandwidth",
    "tensor": "tensor pipe",
    "lsu": "load-store pipe",
    "latency": "latency",
    "dispatch": "small blocks",
}


@dataclass(frozen=True, slots=True)
class Cause:
    """`share` is of the kernel's time, and an estimate. `floor` names the resource of a limit."""

    name: str
    share: float
    floor: str | None = None


def rank(model: TimeModel, measured_us: float | None) -> list[Cause]:
    has_launch = model.subject.grid is not None
    faults = [fault for fault in FAULTS if has_launch or fault != "ragged wave"]
    now, best = model.estimate(), model.estimate(faults)
    launch_us = now.launch_us if has_launch and model.subject.arguments is not None else 0
    whole_us = now.work_us + launch_us

    # Two faults can hide each other, so each is weighed both as the first mended and as the last.
    worth_us = {}
    for fault in faults:
        first = now.work_us - model.estimate([fault]).work_us
        last = model.estimate([other for other in faults if other != fault]).work_us - best.work_us
        worth_us[fault] = max((first + last) / 2, 0)
    floor_us = max(best.floors.values())
    if measured_us is not None and measured_us < whole_us:
        # The faults cannot be worth more than the time that the kernel takes above its floor.
        room = max(measured_us - launch_us - floor_us, 0) / max(now.work_us - floor_us, 1e-9)
        worth_us = {fault: us * min(room, 1) for fault, us in worth_us.items()}
        whole_us = measured_us

    found = [Cause(fault, us / whole_us) for fault, us in worth_us.items()]
    launch = Cause("launch cost", min(launch_us / whole_us, 1))
    limit = Cause(_LIMITS.get(best.limit, "arithmetic"), min(floor_us / whole_us, 1), best.limit)
    leading = [cause for cause in found if cause.share >= _LEADS]
    minor = [cause for cause in (*found, launch) if cause.share >= _IS_LISTED]
    ranked = [launch] * (launch.share >= _LAUNCH_LEADS) + _by_share(leading)
    ranked += [limit, *_by_share([cause for cause in minor if cause not in ranked])]
    if measured_us is not None and measured_us > _TOLERANCE * now.us:
        known = now.us / measured_us
        ranked = [Cause(cause.name, cause.share * known, cause.floor) for cause in ranked]
        ranked.insert(0, Cause("unknown", 1 - known))
    return ranked


def overestimates(estimate: Estimate, measured_us: float | None) -> bool:
    return measured_us is not None and estimate.us > _TOLERANCE * measured_us


def _by_share(causes: list[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: -cause.share)
