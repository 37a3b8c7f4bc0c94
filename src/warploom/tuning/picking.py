"""Which candidates are worth their compile: a varied opening, then the leader's relatives."""

import functools
import math
from collections.abc import Mapping

from warploom.library import Config

# Both are in natural logarithms of time, so 0.08 is about 8%.
_CROWDING = 0.08
_STEP_FROM_LEADER = 0.03


def opening(estimates: Mapping[Config, float], count: int) -> list[Config]:
    """Good estimates that differ from each other, because the model errs alike on similar ones."""
    costs = {config: _log(estimate) for config, estimate in estimates.items()}
    picked: list[Config] = []
    while costs and len(picked) < count:
        best = min(costs, key=costs.__getitem__)
        picked.append(best)
        del costs[best]
        for config in costs:
            costs[config] += _CROWDING * 0.5 ** (_distance(config, best) - 1)
    return picked


def relatives(
    estimates: Mapping[Config, float], times: Mapping[Config, float], count: int
) -> list[Config]:
    """The untimed candidates that look best, once the model's errors on their kin are known."""
    errors = {c: _log(time) - _log(estimates[c]) for c, time in times.items() if c in estimates}
    if not errors:
        return opening(estimates, count)
    leader = min(errors, key=times.__getitem__)

    def cost(config: Config) -> float:
        weights = {timed: 0.25 ** _distance(config, timed) for timed in errors}
        error = sum(weights[timed] * errors[timed] for timed in errors) / sum(weights.values())
        return _log(estimates[config]) + error + _STEP_FROM_LEADER * _distance(config, leader)

    return sorted((config for config in estimates if config not in times), key=cost)[:count]


def _distance(one: Config, other: Config) -> int:
    """How many parameters differ. Another family is further than any relative."""
    if one.family != other.family:
        return 8
    return len({name for name, _ in _settings(one) ^ _settings(other)})


@functools.lru_cache(1 << 14)
def _settings(config: Config) -> frozenset[tuple[str, object]]:
    return frozenset(config.parameters)


def _log(time_us: float) -> float:
    return math.log(max(time_us, 1e-3))
