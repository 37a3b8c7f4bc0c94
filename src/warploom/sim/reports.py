"""The places in a program, and the wording of what the simulator reports about them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warploom import ir
from warploom.errors import SimulationError


@dataclass(frozen=True, slots=True, eq=False)
class ProgramSite:
    """A load, a store, a loop or a call. `what` names it in a sentence."""

    what: str
    source: ir.Source | None
    role: str | None
    instr: ir.Instr | None = None

    @property
    def in_async_proxy(self) -> bool:
        return self.instr is not None and self.instr.proxy == "async"

    @property
    def scope(self) -> str | None:
        """That of an atomic operation. None for any other access."""
        return self.instr.scope if self.instr else None

    @property
    def completion(self) -> str:
        return self.instr.completion if self.instr else "immediate"


def element(name: str, indices: Sequence[Any]) -> str:
    return f"`{name}[{', '.join(str(int(i)) for i in indices)}]`" if len(indices) else f"`{name}`"


def party(site: ProgramSite, block: object, threads: object, label: str = "") -> str:
    """Who did what, and on which line."""
    role = f" (role {site.role!r})" if site.role else ""
    text = f"  {label}{': ' * bool(label)}{site.what}, by {threads}{role} of {block}"
    return f"{text}\n  {site.source.quoted()}" if site.source else text


def fault(headline: str, *parties: str, advice: str = "") -> SimulationError:
    return SimulationError("\n\n".join([headline, *parties, *[f"  {advice}"] * bool(advice)]))
