"""The `warploom` command. Results go to standard output and progress to standard error."""

import importlib
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from warploom.errors import Error

# Each command is "module:function". Only the one that runs is imported. Its module may define
# CONTEXT_SETTINGS, which go to typer.
COMMANDS = {
    "problems": "problems:problems",
    "tune": "tune:tune",
    "find-exact": "tune:find_exact",
    "bench": "bench:bench",
    "which": "which:which",
    "compare": "compare:compare",
    "compile": "compile:compile_kernel",
    "explain": "explain:explain",
    "doctor": "doctor:doctor",
}

REFUSED = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    named = [name for name in arguments[:1] if name in COMMANDS]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _application(named or COMMANDS)(arguments, prog_name="warploom")
    except SystemExit as stop:
        return int(stop.code or 0)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"error: {where}{error.strerror or error}.", file=sys.stderr)
        return REFUSED
    return 0


def _application(names: Iterable[str]) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_warploom)
    for name in names:
        module_name, function = COMMANDS[name].split(":")
        module = importlib.import_module(f"warploom.cli.{module_name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        application.command(name, context_settings=settings)(getattr(module, function))
    return application


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        try:
            print(f"warploom {metadata.version('warploom')}")
        except metadata.PackageNotFoundError:
            print("warploom, run from its source folder")
        raise typer.Exit


def _warploom(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile, tune and time tensor-core kernels."""


def _show_warning(message: Warning | str, *details: object, **named: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
