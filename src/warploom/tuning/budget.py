"""Sharing a time budget: problems where count times time is greatest come first and get most."""

import dataclasses
from collections.abc import Sequence

from warploom.errors import Error
from warploom.tuning.library import Library
from warploom.tuning.local import Worker
from warploom.tuning.results import Task
from warploom.tuning.search import planned_candidates

LEAST_CANDIDATES = 3
# What a candidate costs: its compile on one core, its check and capture, and its calls.
_COMPILE_S = 1.0
_SETUP_S = 0.02
_LAPS = 6


def prioritise(
    tasks: Sequence[Task], library: Library, workers: Sequence[Worker], budget_s: float | None
) -> list[Task]:
    """The tasks, heaviest first, each limited to the candidates that its share pays for."""
    gpu = workers[0].gpu

    def estimate_us(task: Task) -> float:
        try:
            return library.estimate(task.problem, library.candidates(task.problem, gpu)[0], gpu)
        except (Error, IndexError):
            return 0.0  # its search will say what is wrong

    timed = sorted(((t, estimate_us(t)) for t in tasks), key=lambda pair: -pair[0].count * pair[1])
    if budget_s is None:
        return [task for task, _ in timed]
    left_s, left_weight = budget_s * len(workers), sum(task.count * us for task, us in timed)
    shared = []
    for task, time_us in timed:
        calls = (task.method.cold_iterations or 1) + _LAPS * (task.method.iterations or 1)
        each_s = max(_COMPILE_S / workers[0].jobs, _SETUP_S + calls * time_us / 1e6)
        weight = task.count * time_us
        share_s = left_s * weight / left_weight if left_weight > weight else left_s
        most = max(LEAST_CANDIDATES, int(share_s / each_s))
        # What a problem cannot use passes on to the lighter ones.
        left_s -= each_s * min(most, planned_candidates(task, library, gpu) if time_us else 0)
        left_weight -= weight
        shared.append(dataclasses.replace(task, most_candidates=most))
    return shared
