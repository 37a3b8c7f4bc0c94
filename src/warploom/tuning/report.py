"""`report.html`: one page that needs no script, no other file and no network."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from warploom.files import write_whole
from warploom.ir.dtypes import f32
from warploom.library import spell
from warploom.tuning import summary
from warploom.tuning.folder import Folder
from warploom.tuning.results import Limits, Result, split_of

_TITLE = b"<title>Warploom tuning report</title>"

# The roofline's plot, in the units of its SVG.
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 900, 16, 330


@dataclass(frozen=True, slots=True)
class _Point:
    x: float
    y: float
    radius: float
    label: str


@dataclass(frozen=True, slots=True)
class _Roofline:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    roofs: list[
        tuple[str, float, float, str]
    ]  # a polyline's points, its label's x and y, its label
    points: list[_Point]


@dataclass(frozen=True, slots=True)
class _Splits:
    """One problem's best time with no split, if that was tried, and with each number of splits."""

    result: Result
    unsplit_us: float | None
    split_us: dict[int, float]

    @property
    def best(self) -> int:
        return min(self.split_us, key=self.split_us.__getitem__)


def write_report(folder: Folder) -> Path:
    """Writes `report.html`, or `report-2.html` and so on where that is someone else's file."""
    names = itertools.chain(["report.html"], (f"report-{n}.html" for n in itertools.count(2)))
    with folder.current_results() as results:
        path = next(folder.path / name for name in names if _may_replace(folder.path / name))
        write_whole(path, render_report(results))
    return path


def _may_replace(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _TITLE in file.read(1024)
    except OSError:
        return not os.path.lexists(path)


def render_report(results: Iterable[Result]) -> str:
    groups = defaultdict(list)
    for result in sorted(results, key=summary.weight_us, reverse=True):
        groups[result.card, result.measured].append(result)
    sections = [
        {
            "card": card,
            "measured": measured,
            "results": group,
            "limits": list(dict.fromkeys(result.limits for result in group)),
            "whole_us": sum(map(summary.weight_us, group)),
            "untuned": summary.total(group, lambda result: result.untuned_score),
            "vendor": summary.total(group, lambda result: result.vendor_score),
            "roofline": _roofline([result for result in group if result.score], group[0].limits),
            "splits": _splits(group),
        }
        for (card, measured), group in sorted(groups.items(), key=lambda item: not item[0][1])
    ]
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "duration": summary.duration,
        "spelled": summary.title,
        "spell": spell,
        "weight_us": summary.weight_us,
        "log2": math.log2,
    }
    frame = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM}
    return pages.get_template("report.html.jinja").render(sections=sections, frame=frame)


def _splits(results: Sequence[Result]) -> list[_Splits]:
    rows = []
    for result in results:
        best: dict[int, float] = {}
        for trial in result.trials:
            time_us = trial.time_us if result.measured else trial.estimate_us
            if time_us and not trial.fault:
                split = split_of(trial.config)
                best[split] = min(time_us, best.get(split, math.inf))
        unsplit_us = best.pop(1, None)
        if best:
            rows.append(_Splits(result, unsplit_us, best))
    return rows


def _roofline(results: Sequence[Result], limits: Limits) -> _Roofline | None:
    rates = [
        (result, result.problem.flops / result.problem.bytes_moved, flops / score.time_us / 1e6)
        for result in results
        if (score := result.score) and (flops := result.problem.flops)
    ]
    if not rates:
        return None
    types = {result.problem.dtypes[0] for result, _, _ in rates}
    peaks = {"16-bit": limits.tflops}
    if any(dtype.is_fp8 for dtype in types):
        peaks["FP8, twice that"] = 2 * limits.tflops
    if f32 in types:
        peaks["float32, as six 16-bit products"] = limits.tflops / 6
    bandwidth = limits.terabytes_per_s
    across = _LogAxis([*(x for _, x, _ in rates), 1, 4 * limits.tflops / bandwidth], _LEFT, _RIGHT)
    up = _LogAxis([*(y for _, _, y in rates), 1.5 * max(peaks.values()), 10], _BOTTOM, _TOP)
    start = max(across.least, up.least / bandwidth)
    roofs = []
    for name, peak in peaks.items():
        corners = (start, start * bandwidth), (peak / bandwidth, peak), (across.most, peak)
        line = " ".join(f"{across.at(x)},{up.at(y)}" for x, y in corners)
        # Left of the knee, a label is above the slope, where no problem can lie.
        label_x, label_y = across.at(peak / bandwidth) - 24, up.at(peak)
        roofs.append((line, label_x, label_y, f"{name}: {peak:.0f} TFLOP/s"))
    heaviest = max(summary.weight_us(result) for result in results) or 1.0
    points = [
        _Point(
            across.at(x),
            up.at(y),
            round(3.5 + 6 * math.sqrt(summary.weight_us(result) / heaviest), 1),
            f"{summary.title(result)}: {y:.3g} TFLOP/s, {y / x:.2f} TB/s",
        )
        for result, x, y in rates
    ]
    return _Roofline(across.ticks(), up.ticks(), roofs, points)


class _LogAxis:
    """A logarithmic axis over whole decades, from `start` to `end` on the page."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = max(math.ceil(math.log10(max(values))), self._low + 1)
        self._start, self._end = start, end
        self.least, self.most = 10.0**self._low, 10.0**self._high

    def at(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        decades = (10.0**power for power in range(self._low, self._high + 1))
        return [(self.at(value), f"{value:g}") for value in decades]
