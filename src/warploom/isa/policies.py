"""What stays in L2: cache policies, as values that loads, stores and TMA take."""

import functools
from typing import Any

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import u64
from warploom.isa.declare import Instruction, Selection, meaning, spelled

PRIORITIES = ("evict_first", "evict_last", "evict_normal")


def cache_policy(priority: str, fraction: float = 1.0) -> lang.Value:
    """A policy that gives `fraction` of the lines it touches this priority of eviction."""
    policy = lang.alloc(u64)
    create_policy(policy, priority=priority, fraction=fraction)
    return policy[()]


@Instruction
def create_policy(policy: Any, priority: str, fraction: float = 1.0) -> Selection:
    """Sets a local u64 to a policy. `cache_policy` is the short way."""
    if priority not in PRIORITIES:
        raise Error(f"a priority is one of {', '.join(PRIORITIES)}, not {priority!r}.")
    if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise Error(f"a policy's fraction is a fixed number above 0 and up to 1, not {fraction!r}.")
    return _create(priority, float(fraction)), (policy,)


@functools.cache
def _create(priority: str, fraction: float) -> ir.Instr:
    def opaque(policy: lang.Array) -> None:
        policy[()] = 0  # a hint changes no result

    ports = (ir.Port("policy", u64, ("local",), reads=False, writes=True),)
    text = f"createpolicy.fractional.L2::{priority}.b64 $policy, {fraction:.8f};"
    return ir.Instr(
        "isa.create_policy", ports, spelled(text, ports), meaning(opaque, ports),
        options={"priority": priority, "fraction": fraction}, needs=ir.Needs("sm_80", (7, 4)),
    )  # fmt: skip
