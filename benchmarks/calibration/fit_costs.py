"""Fits the rates of the wgmma and thin families' cost models to the times in tuning folders.

    python -m benchmarks.calibration.fit_costs DIR... [--write] [--held-out]

It prints the regret: the measured time of the model's favourite among a problem's timed
candidates, over the best of them. `--held-out` fits to two thirds of the problems and judges on the
rest; `--write` puts the new rates into the source. The suite's shapes are judged and never fitted,
so that the suite's untuned figures show what a new shape gets.
"""

import argparse
import dataclasses
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.calibration.ship_tables import shippable
from warploom.dispatch.tables import CardKind
from warploom.errors import Error
from warploom.library import GPUS, Config, Gpu, Problem, spell
from warploom.operators.matmul.kernels import skinny, wgmma
from warploom.operators.matmul.kernels.wgmma import cost
from warploom.tuning.folder import Folder

# By family: what lists a launch's demands, and the module with `Rates`, `RATES` and `time_us`.
MODELS: dict[str, tuple[Any, ModuleType]] = {
    "wgmma": (wgmma.demands, cost),
    "thin": (skinny.demands, skinny),
}
FITTED_OPS = ("matmul", "conv2d")  # other operators have families of the same names
NOISE = 0.02  # errors past this, in natural logarithms of time, count linearly
JITTER_US = 0.15  # how much a short launch's time differs between races
LEVEL_WEIGHT = 1.0  # ranks choose a kernel; the level only matters against other families
PRIOR_WEIGHT = 0.02  # keeps a rate that the data say little of near its present value

Rates = dict[str, Any]  # by family


@dataclass(frozen=True, slots=True)
class Timed:
    problem: Problem
    gpu: Gpu
    config: Config
    time_us: float


class Samples:
    """Timed candidates. Each family's demands are one record of arrays."""

    def __init__(self, timed: Iterable[Timed]) -> None:
        self.timed: list[Timed] = []
        rows: dict[str, list[Any]] = {family: [] for family in MODELS}
        for each in sorted(timed, key=lambda each: each.config.family):
            try:
                demands = MODELS[each.config.family][0](each.problem, each.config, each.gpu)
            except Error:
                continue  # the family has changed since
            rows[each.config.family].append(demands)
            self.timed.append(each)
        self._demands = {family: _stacked(rows[family]) for family in sorted(rows) if rows[family]}
        numbers: dict[tuple[Problem, Gpu], int] = {}
        self.owners = np.array(
            [numbers.setdefault((t.problem, t.gpu), len(numbers)) for t in self.timed], int
        )
        self.problems = [problem for problem, _ in numbers]
        self.times_us = np.array([each.time_us for each in self.timed])
        self.best_us = np.full(len(numbers), np.inf)
        np.minimum.at(self.best_us, self.owners, self.times_us)

    def estimates(self, rates: Rates) -> np.ndarray:
        each = (MODELS[name][1].time_us(d, rates[name]) for name, d in self._demands.items())
        return np.concatenate(list(each))

    def regrets(self, rates: Rates) -> np.ndarray:
        order = np.lexsort((self.estimates(rates), self.owners))
        favourites = order[np.searchsorted(self.owners[order], range(len(self.problems)))]
        return self.times_us[favourites] / self.best_us


def _stacked(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], tuple):
        return type(rows[0])(*map(_stacked, zip(*rows, strict=True)))
    return np.array(rows, float)


def read_times(folders: Sequence[Path]) -> Iterator[Timed]:
    cards = {CardKind.of(gpu): gpu for gpu in GPUS.values()}
    for result in (result for path in folders for result in Folder(path).results.values()):
        ours = result.card in cards and result.winner and result.winner.family in MODELS
        ours = ours and result.problem.op in FITTED_OPS
        for trial in result.trials if ours else ():
            if trial.time_us and trial.config.family in MODELS:
                yield Timed(result.problem, cards[result.card], trial.config, trial.time_us)


def present_rates() -> Rates:
    return {family: module.RATES for family, (_, module) in MODELS.items()}


def fit(samples: Samples, start: Rates, most_steps: int = 60) -> Rates:
    """Each rate is scaled by a positive factor. Candidates near the best weigh most."""
    weights = 0.25 + (samples.best_us[samples.owners] / samples.times_us) ** 4
    weights *= samples.times_us / (samples.times_us + JITTER_US / NOISE)
    values = {family: np.array(dataclasses.astuple(rates)) for family, rates in start.items()}
    cuts = np.cumsum([len(each) for each in values.values()])

    def scaled(logs: np.ndarray) -> Rates:
        parts = zip(values, np.split(np.exp(logs), cuts), strict=False)
        return {name: type(start[name])(*(values[name] * part).tolist()) for name, part in parts}

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(np.maximum(samples.estimates(scaled(logs)), 0.1) / samples.times_us)
        sums = (np.bincount(samples.owners, terms) for terms in (weights * errors, weights))
        levels = np.divide(*sums)
        ranks = weights * (errors - levels[samples.owners])
        return np.concatenate([ranks, LEVEL_WEIGHT * levels, PRIOR_WEIGHT * logs])

    found = least_squares(
        residuals, np.zeros(cuts[-1]), bounds=(-2.5, 2.5), loss="soft_l1", f_scale=NOISE,
        max_nfev=most_steps, ftol=3e-4,
    )  # fmt: skip
    return scaled(found.x)


def report(title: str, samples: Samples, before: Rates, after: Rates) -> None:
    if not samples.timed:
        return
    print(f"{title}: {len(samples.problems)} problems, {len(samples.timed)} times")
    for name, rates in ("before", before), ("after", after):
        regrets = samples.regrets(rates)
        error = np.median(abs(np.log(samples.estimates(rates) / samples.times_us)))
        worst = spell(samples.problems[int(np.argmax(regrets))])
        print(
            f"  {name:7}median error {error:.1%}, mean regret "
            f"{statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.2f} ({worst})"
        )


def write(rates: Rates) -> None:
    for family, (_, module) in MODELS.items():
        path = Path(str(module.__file__))
        text = path.read_text()
        for name, value in dataclasses.asdict(rates[family]).items():
            spelled = repr(float(f"{value:.3g}"))
            text, count = re.subn(rf"(?m)^(    {name}: float = )\S+", rf"\g<1>{spelled}", text)
            assert count == 1, name
        path.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true")
    mode.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    timed = list(read_times(options.folders))
    allowed = shippable(dict.fromkeys(each.problem for each in timed), most_flops=float("inf"))
    roles = dict.fromkeys(allowed, "fitted")
    roles |= dict.fromkeys(allowed[2::3] * options.held_out, "held out")
    sets = {
        title: Samples(each for each in timed if roles.get(each.problem, "the suite") == title)
        for title in ("fitted", "held out", "the suite")
    }
    if not sets["fitted"].timed:
        parser.error("the folders hold no times of these families outside the suite's shapes")
    rates = fit(sets["fitted"], present_rates())
    for title, samples in sets.items():
        report(title, samples, present_rates(), rates)
    if options.write:
        write(rates)


if __name__ == "__main__":
    main()
