"""The public surface must keep working, so `fixtures/public.txt` lists it.

To record an addition, run `python tests/test_public.py`. A line that it removes, or changes by more
than a new optional argument, breaks someone's program.
"""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer

import warploom as wl
from warploom import cli, isa
from warploom.isa.ring import Cursor

LISTED = Path(__file__).parent / "fixtures" / "public.txt"
MODULES = ("warploom", "warploom.isa", "warploom.l2", "warploom.torch")


def spelled(name, value):
    """Only tracing makes a `Proc`, so its fields are no part of the surface."""
    is_error = isinstance(value, type) and issubclass(value, Exception)
    if not callable(value) or is_error or value is wl.Proc:
        return name
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def names(module):
    loaded = importlib.import_module(module)
    return [spelled(f"{module}.{name}", getattr(loaded, name)) for name in sorted(loaded.__all__)]


def members():
    owners = {kind: sorted(vars(kind)) for kind in (wl.Schedule, isa.Ring, Cursor)}
    owners[isa.Layout] = ["position", "row_major", "swizzled"]
    return [
        spelled(f"{kind.__name__}.{name}", getattr(kind, name))
        for kind, own in owners.items()
        for name in own
        if not name.startswith("_")
    ]


def flags():
    commands = typer.main.get_command(cli._application(cli.COMMANDS)).commands
    options = [
        f"warploom {name} {word}"
        for name, command in commands.items()
        for parameter in command.params
        for word in (*parameter.opts, *parameter.secondary_opts)
        if word.startswith("-")
    ]
    return sorted(options + [f"warploom {name}" for name in commands])


def variables():
    sources = (path.read_text() for path in Path(wl.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r"\bWARPLOOM_\w+", text)})


def surface():
    return [*(line for m in MODULES for line in names(m)), *members(), *flags(), *variables()]


def test_the_public_surface_is_as_listed():
    pytest.importorskip("torch")
    assert surface() == LISTED.read_text().splitlines()


if __name__ == "__main__":
    LISTED.write_text("\n".join(surface()) + "\n")
