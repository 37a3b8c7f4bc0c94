"""Fits the rates of the wgmma family's cost model to the times in tuning folders.

    python benchmarks/fit_costs.py DIR... [--write] [--held-out]

It prints the regret: the measured time of the model's favourite among a problem's timed
candidates, over the best of them. `--held-out` fits to two thirds of the problems and judges on the
rest; `--write` puts the new rates into kernels/wgmma/cost.py. The suite's shapes are judged and
never fitted, so that the suite's untuned figures show what a new shape gets.
"""

import argparse
import dataclasses
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from ship_tables import shippable

from warploom import dispatch, kernels
from warploom.dispatch.tables import Card
from warploom.errors import Error
from warploom.kernels.wgmma import cost
from warploom.kernels.wgmma.forms import Form, form_of
from warploom.kernels.wgmma.launches import Launch, launch_of, settings_of
from warploom.problems import GPUS, Gpu, Problem
from warploom.tuning.folder import Folder

NAMES = [field.name for field in dataclasses.fields(cost.Rates)]
NOISE = 0.03  # errors past this, in natural logarithms of time, count linearly
LEVEL_WEIGHT = 0.5  # ranks choose a kernel; the level only matters against other families
PRIOR_WEIGHT = 0.03  # keeps a rate that the data say little of near its present value


@dataclass(frozen=True)
class Sample:
    """One problem's timed candidates."""

    problem: Problem
    gpu: Gpu
    form: Form
    launches: list[Launch]
    times_us: np.ndarray

    def errors(self, rates: cost.Rates) -> np.ndarray:
        estimates = [
            cost.time_us(self.problem, self.form, x, self.gpu, rates) for x in self.launches
        ]
        return np.log(estimates / self.times_us)

    def regret(self, rates: cost.Rates) -> float:
        favourite = np.argmin(self.errors(rates) + np.log(self.times_us))
        return self.times_us[favourite] / self.times_us.min()


def read_samples(folders: Sequence[Path]) -> list[Sample]:
    cards, samples = {Card.of(gpu): gpu for gpu in GPUS.values()}, []
    for result in (result for path in folders for result in Folder(path).results.values()):
        problem, gpu = result.problem, cards.get(result.card)
        trials = [t for t in result.trials if t.time_us and t.config.family == "wgmma"]
        if gpu is None or not trials:
            continue
        form, timed = form_of(problem, kernels.packed_operands(problem)), []
        for trial in trials:
            try:
                timed.append(
                    (launch_of(problem, form, settings_of(trial.config), gpu), trial.time_us)
                )
            except Error:
                continue  # the family has changed since
        if len(timed) > 1:
            launches, times_us = zip(*timed, strict=True)
            samples.append(Sample(problem, gpu, form, list(launches), np.array(times_us)))
    return samples


def fit(samples: Sequence[Sample], start: cost.Rates, most_steps: int = 15) -> cost.Rates:
    """Each rate is scaled by a positive factor. Candidates near the best weigh most."""
    weights = [0.15 + (sample.times_us.min() / sample.times_us) ** 4 for sample in samples]

    def scaled(logs: np.ndarray) -> cost.Rates:
        values = np.exp(logs) * dataclasses.astuple(start)
        return cost.Rates(*values.tolist())

    def residuals(logs: np.ndarray) -> np.ndarray:
        rates, parts = scaled(logs), [PRIOR_WEIGHT * logs]
        for sample, weight in zip(samples, weights, strict=True):
            errors = sample.errors(rates)
            level = np.average(errors, weights=weight)
            parts += [weight * (errors - level), [LEVEL_WEIGHT * level]]
        return np.concatenate(parts)

    found = least_squares(
        residuals, np.zeros(len(NAMES)), bounds=(-3, 3), loss="soft_l1", f_scale=NOISE,
        max_nfev=most_steps, ftol=2e-3,
    )  # fmt: skip
    return cost.Rates(*(float(f"{x:.3g}") for x in dataclasses.astuple(scaled(found.x))))


def report(title: str, samples: Sequence[Sample], before: cost.Rates, after: cost.Rates) -> None:
    if not samples:
        return
    print(f"{title}: {len(samples)} problems, {sum(len(s.launches) for s in samples)} times")
    for name, rates in ("before", before), ("after", after):
        regrets = [sample.regret(rates) for sample in samples]
        error = np.median(abs(np.concatenate([sample.errors(rates) for sample in samples])))
        worst = dispatch.spell(samples[int(np.argmax(regrets))].problem)
        print(
            f"  {name:7}median error {error:.1%}, mean regret "
            f"{statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.2f} ({worst})"
        )


def write(rates: cost.Rates) -> None:
    path = Path(cost.__file__)
    text = path.read_text()
    for name, value in dataclasses.asdict(rates).items():
        spelled = re.sub(r"e\+0?", "e", f"{value:.3g}") if value >= 1e4 else repr(value)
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
    samples = read_samples(options.folders)
    allowed = set(shippable((sample.problem for sample in samples), most_flops=float("inf")))
    fitted = [sample for sample in samples if sample.problem in allowed]
    held = fitted[2::3] if options.held_out else []
    fitted = [sample for sample in fitted if all(sample is not other for other in held)]
    if not fitted:
        parser.error("the folders hold no times of the wgmma family outside the suite's shapes")
    rates = fit(fitted, cost.RATES)
    report("fitted", fitted, cost.RATES, rates)
    report("held out", held, cost.RATES, rates)
    report("the suite", [s for s in samples if s.problem not in allowed], cost.RATES, rates)
    print(rates)
    if options.write:
        write(rates)


if __name__ == "__main__":
    main()
