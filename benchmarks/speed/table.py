"""Turns what `warploom bench --json` wrote into the Markdown of docs/performance.md.

    python -m benchmarks.speed.table FILE... [--rows]

A later file's row replaces an earlier file's row for the same problem.
"""

import argparse
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from warploom.ir.dtypes import f16
from warploom.operators.dot.problem import Dot
from warploom.tuning.scores import BenchRun, Group, Ratios, Row, read_run, summarise

# The peer's time over ours, tuned: the mean, and the worst row.
TARGETS = {
    "large": (1.00, 0.96),
    "medium": (1.05, 0.98),
    "deep": (1.10, 1.00),
    "decode": (1.12, 0.98),
    "fp8": (1.03, 0.96),
    "unaligned": (3.0, 1.5),
    "float32": (2.0, 1.8),
    "small-float32": (1.00, 0.90),
    "fused": (1.08, 1.00),
    "conv": (1.05, 0.92),
    "conv-batch-1": (1.20, 0.95),
    "conv-dgrad": (1.15, 0.92),
    "conv-wgrad": (1.15, 0.92),
    "dot": (1.8, 1.5),
    "rows": (1.10, 0.97),
    "attention": (1.10, 1.00),
    "attention-training": (1.03, 0.92),
    "attention-decode": (1.20, 0.98),
    "attention-paged": (1.14, 0.93),  # within 5% of the target above
    "experts": (1.15, 1.02),
    "expert-layer": (1.35, 1.10),
    "four-bit-decode": (2.8, 2.2),
    "four-bit-batch": (1.7, 1.3),
    "four-bit-prefill": (0.92, 0.85),
}
# The same with a small PyTorch kernel between calls.
APART_TARGETS = {
    "large": (1.01, 0.98),
    "medium": (1.05, 0.98),
    "deep": (1.12, 0.98),
    "decode": (1.13, 1.03),
    "one-row": (1.15, 1.00),
    "fp8": (1.04, 0.99),
    "gradient": (1.05, 0.97),
    "conv": (1.20, 1.00),
}
FP8_DOT_GAIN, FP8_DOT_LARGE_BYTES = 1.8, 32 << 20
BANDWIDTH_ROWS, BANDWIDTH_SHARE = 32768, 0.9


def report(recordings: Sequence[BenchRun], every_row: bool = False) -> str:
    rows = list({row.problem: row for recording in recordings for row in recording.rows}.values())
    losses = [row for row in rows if row.faults or (ratio(row) or 1) < 1]
    sections = [
        "\n\n".join(map(provenance, recordings)),
        table(GROUP_COLUMNS, (group_cells(group, rows) for group in summarise(rows))),
        titled("With a kernel between calls", table(GROUP_COLUMNS[:-1], apart_cells(rows))),
        titled("Every row" if every_row else "Losses", rows_table(rows if every_row else losses)),
        titled("Float32 error", table(ERROR_COLUMNS, error_cells(rows))),
        titled("FP8 dots against our float16 ones", table(DOT_COLUMNS, dot_cells(rows))),
        titled("Constant weights", table(CONSTANT_COLUMNS, constant_cells(rows))),
    ]
    return "\n\n".join(filter(None, sections))


def provenance(recording: BenchRun) -> str:
    states = [
        f"- {when}: {h}" for when, h in zip(("Before", "After"), recording.health, strict=False)
    ]
    cut_short = ["- The run was cut short."] if len(states) < 2 else []
    return "\n".join([f"    {' '.join(recording.command.split())}", "", *states, *cut_short])


GROUP_COLUMNS = [
    *("Group", "Rows", "Tuned mean", "Tuned worst", "Untuned mean", "Untuned worst"),
    *("Target", "Met", "Of the card's limit"),
]


def group_cells(group: Group, rows: Sequence[Row]) -> list[str]:
    target, score = TARGETS.get(group.name), group.tuned or group.untuned
    met = target and score and score.mean >= target[0] and score.worst >= target[1]
    if group.name == "float32":
        met = met and all(as_accurate(row) for row in rows if row.group == group.name)
    return [
        group.name,
        f"{group.rows} ({group.failed} failed)" if group.failed else str(group.rows),
        *score_cells(group.tuned),
        *score_cells(group.untuned),
        f"{target[0]:.2f} / {target[1]:.2f}" if target else "",
        yes_or_no(met and not group.failed) if target else "",
        figure(group.of_limit and group.of_limit.mean, ".0%"),
    ]


def apart_cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    for group in summarise(rows):
        if score := group.tuned_apart or group.untuned_apart:
            target = APART_TARGETS.get(group.name)
            met = target and score.mean >= target[0] and score.worst >= target[1]
            yield [
                group.name,
                str(group.rows),
                *score_cells(group.tuned_apart),
                *score_cells(group.untuned_apart),
                f"{target[0]:.2f} / {target[1]:.2f}" if target else "",
                yes_or_no(met and not group.failed) if target else "",
            ]


def rows_table(rows: Sequence[Row]) -> str:
    columns = ["Group", "Problem", "Ours, us", "Peer, us", "Peer", "Tuned", "Untuned"]

    def cells(row: Row) -> list[str]:
        beside = "".join(f" ({name}: {row.others_us[name]:.1f})" for name in row.beside)
        ours = "failed" if row.faults else figure(row.ours_us, ".1f")
        times = [ours, figure(row.peer_us, ".1f"), (row.peer or "") + beside]
        ratios = [figure(row.tuned_ratio), figure(row.untuned_ratio), figure(row.of_limit, ".0%")]
        return [row.group, row.name, *times, *ratios]

    return table([*columns, "Of the card's limit"], map(cells, rows))


ERROR_COLUMNS = ["Problem", "Our error", "The peer's error", "No larger"]


def error_cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    for row in rows:
        if row.group == "float32":
            errors = figure(row.error, ".1e"), figure(row.peer_error, ".1e")
            yield [row.name, *errors, yes_or_no(as_accurate(row))]


DOT_COLUMNS = ["Size", "Float16, us", "FP8, us", "Gain", "Target", "Of bandwidth", "Met"]


def dot_cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    dots = {row.problem: row for row in rows if isinstance(row.problem, Dot) and row.ours_us}
    for problem, narrow in dots.items():
        half = problem.a.is_fp8 and dots.get(dataclasses.replace(problem, a=f16, b=f16))
        if not half:
            continue
        gain, large = half.ours_us / narrow.ours_us, half.problem.bytes_moved >= FP8_DOT_LARGE_BYTES
        met = gain >= (FP8_DOT_GAIN if large else 1 - max(half.spread, narrow.spread))
        if problem.m == BANDWIDTH_ROWS:
            met = met and min(half.of_limit, narrow.of_limit) >= BANDWIDTH_SHARE
        yield [
            f"{problem.m}x{problem.k}",
            *(figure(row.ours_us, ".1f") for row in (half, narrow)),
            *(figure(gain), figure(FP8_DOT_GAIN if large else 1)),
            " / ".join(figure(row.of_limit, ".0%") for row in (half, narrow)) if large else "",
            yes_or_no(met),
        ]


CONSTANT_COLUMNS = ["Group", "Rows", "Mean", "Worst"]


def constant_cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    for group in summarise([row for row in rows if row.constant_ratio]):
        yield [group.name, str(group.rows), *score_cells(group.constant)]


def ratio(row: Row) -> float | None:
    return row.tuned_ratio if row.tuned_config else row.untuned_ratio


def as_accurate(row: Row) -> bool:
    return row.error is not None and row.peer_error is not None and row.error <= row.peer_error


def score_cells(score: Ratios | None) -> list[str]:
    return [figure(score and score.mean), figure(score and score.worst)]


def figure(value: float | None, style: str = ".2f") -> str:
    return "" if value is None else format(value, style)


def yes_or_no(met: object) -> str:
    return "yes" if met else "no"


def titled(title: str, body: str) -> str:
    return body and f"### {title}\n\n{body}"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        plain = (re.sub(r"[\\|<*`\[]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(plain)} |"

    body = [line(cells) for cells in rows]
    return "\n".join([line(columns), "|---" * len(columns) + "|", *body]) if body else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rows", action="store_true", help="list every row, not only the losses")
    options = parser.parse_args()
    print(report([read_run(path) for path in options.files], options.rows))


if __name__ == "__main__":
    main()
