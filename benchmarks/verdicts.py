"""How the benchmarks report a figure against its target. A miss makes the exit status 1."""

import sys
from collections.abc import Iterable


def at_least(what: str, value: float, target: float) -> bool:
    return _report(what, value, f"at least {target:g}", value >= target)


def at_most(what: str, value: float, target: float) -> bool:
    return _report(what, value, f"at most {target:g}", value <= target)


def finish(met: Iterable[bool]) -> None:
    sys.exit(0 if all(met) else 1)


def _report(what: str, value: float, target: str, met: bool) -> bool:
    figure = value if isinstance(value, int) else f"{value:.4g}"
    print(f"{'met   ' if met else 'MISSED'}  {what}: {figure} (target: {target})", flush=True)
    return met
