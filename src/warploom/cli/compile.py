"""`warploom compile`: one stage of the pipeline, for a kernel in a Python file."""

import contextlib
import enum
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from warploom import ir
from warploom.errors import Error
from warploom.files import write_whole
from warploom.isa.targets import parse_target
from warploom.lang import KernelFunction

_MODULE = "__warploom_source__"  # not "__main__", so that a script's own run is left out


class Stage(enum.StrEnum):
    ir = "ir"
    lowered = "lowered"
    cuda = "cuda"
    ptx = "ptx"
    sass = "sass"
    cubin = "cubin"


def compile_kernel(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:NAME",
            help="A Proc, a Schedule, or a kernel that needs no arguments to trace.",
        ),
    ],
    target: Annotated[
        str, typer.Option(help='A chip, or MLIR\'s "features=+ptx80 chip=sm_90 O=3".')
    ] = "sm_90a",
    emit: Annotated[Stage, typer.Option(help="The stage to print.")] = Stage.cuda,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write here, not to standard output.")
    ] = None,
) -> None:
    """Print one stage of a kernel's compilation. Runs FILE.py; needs no GPU."""
    parse_target(target)
    if emit is Stage.cubin and output is None and sys.stdout.isatty():
        raise Error("a cubin is binary. Name a file with -o, or read it with --emit sass.")
    data = _stage(load_proc(source), target, emit)
    if output is not None:
        write_whole(output, data)
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _stage(proc: ir.Proc, target: str, stage: Stage) -> bytes:
    from warploom import codegen, lower, runtime

    if stage is Stage.ir:
        text = str(proc)
    elif stage in (Stage.lowered, Stage.cuda):
        lowered = lower.lower(proc, parse_target(target))
        text = codegen.emit(lowered) if stage is Stage.cuda else str(lowered.proc)
    else:
        kernel = runtime.compile(proc, target)
        if kernel.resources.spill_bytes:
            print(f"warning: {kernel.resources.spill_bytes} bytes spill.", file=sys.stderr)
        for warning in kernel.resources.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        if stage is Stage.cubin:
            return kernel.cubin
        text = kernel.ptx if stage is Stage.ptx else kernel.sass
    return text.encode()


def load_proc(source: str) -> ir.Proc:
    file, colon, name = source.rpartition(":")
    if not colon or not (name.isidentifier() or not name):
        file, name = source, ""
    path = Path(file)
    if path.suffix in (".cu", ".ptx", ".cubin"):
        raise Error(
            f"{file} is not Python, and compile takes a Warploom kernel as FILE.py:NAME. "
            f"`warploom explain` reads {path.suffix} files."
        )
    text = path.read_bytes()
    module = types.ModuleType(_MODULE)
    module.__file__ = file
    with _as_a_script(path, module):
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        known = [key for key, value in vars(module).items() if _is_program(value)]
        if name not in known:
            kind = type(getattr(module, name, None)).__name__
            fault = (
                f"`{name}` is of type {kind}" if name in vars(module) else f"it defines no `{name}`"
            )
            hint = f"It has {', '.join(known)}." if known else "It has none."
            raise Error(
                f"name a Proc, a Schedule or a kernel as {file}:NAME"
                f"{f'; {fault}' if name else ''}. {hint}"
            )
        value = getattr(module, name)
        return value.trace() if isinstance(value, KernelFunction) else getattr(value, "proc", value)


def _is_program(value: Any) -> bool:
    if isinstance(value, ir.Proc | KernelFunction):
        return True
    # Whoever holds a Schedule has imported its package, which is slow to load.
    schedule = getattr(sys.modules.get("warploom.schedule"), "Schedule", None)
    return schedule is not None and isinstance(value, schedule)


@contextlib.contextmanager
def _as_a_script(path: Path, module: types.ModuleType) -> Iterator[None]:
    """The file can import its neighbours. What it prints, and its own faults, go to stderr."""
    arguments, folder = sys.argv, str(path.absolute().parent)
    sys.argv, sys.modules[_MODULE] = [str(path)], module
    sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == module.__file__]
        line = ir.Source(str(path), lines[-1] or 0) if lines else None
        raise Error(ir.located(f"{path} raised {type(error).__name__}: {error}", line)) from None
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
