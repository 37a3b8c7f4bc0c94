"""`warploom tune` and `warploom find-exact`."""

import math
import os
from pathlib import Path
from typing import Annotated

import typer

from warploom.cli.terminal import Groups
from warploom.errors import Error


def _number(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number of seconds.")
    return value


_Gpu = Annotated[
    str | None,
    typer.Option(
        "--gpu",
        metavar="CARD",
        help="Time nothing: predict for H100, H200, A100, L40S, B200 or RTX5090.",
    ),
]
_Budget = Annotated[
    float | None,
    typer.Option(
        "--budget",
        metavar="SECONDS",
        min=0,
        callback=_number,
        help="Begin no problem after this long.",
    ),
]
_Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, max=256, help="Compile this many kernels at once."),
]


def tune(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Workloads, any format.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Tuning folder.")],
    groups: Groups = None,
    gpu: _Gpu = None,
    device: Annotated[int | None, typer.Option(min=0, help="The GPU to time on.")] = None,
    budget: _Budget = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Time every candidate.")] = False,
    vendor: Annotated[bool, typer.Option(help="Time the vendor's library too.")] = True,
    grid: Annotated[bool, typer.Option(help="Offer the winners to nearby grid points.")] = True,
    again: Annotated[bool, typer.Option("--again", help="Search finished problems too.")] = False,
    time_limit: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0.1,
            max=3600,
            callback=_number,
            help="When a candidate has hung.",
        ),
    ] = 10.0,
    precompile: Annotated[
        int | None,
        typer.Option(
            metavar="M", min=1, max=1 << 24, help="Compile all that serving needs up to this M."
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the problems over Dask's workers.")
    ] = None,
    jobs: _Jobs = None,
) -> None:
    """Find the fastest kernel for every problem in the files."""
    from warploom.cli.tune_run import Options, run

    options = Options(
        gpu,
        budget,
        jobs,
        device,
        exhaustive,
        vendor,
        grid,
        again,
        time_limit,
        precompile,
        scheduler,
        tuple(groups or ()),
    )
    raise typer.Exit(run(files, output, options))


def find_exact(
    paths: Annotated[list[Path], typer.Argument(metavar="TEMPLATE BUILD_DIR OUT_DIR")],
    gpu: _Gpu = None,
    budget: _Budget = None,
    jobs: _Jobs = None,
) -> None:
    """Tune, with the arguments of hipBLASLt's find_exact.py. BUILD_DIR holds compiled kernels."""
    from warploom.cli.tune_run import Options, run

    if len(paths) < 3:
        raise Error(f"find-exact takes TEMPLATE BUILD_DIR OUT_DIR, and got {len(paths)} of them.")
    *templates, build, output = paths
    try:
        build.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the build folder {build}: {error.strerror}.") from None
    os.environ["WARPLOOM_CACHE"] = str(build.resolve())
    raise typer.Exit(run(templates, output, Options(gpu, budget, jobs)))
