"""The look-up that operators use: it follows WARPLOOM_TUNING, and skips what no longer builds."""

import functools
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from warploom.dispatch.lookup import Choice, Lookup
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families, spell
from warploom.runtime import cache

T = TypeVar("T")

# A fault that has nothing to do with the configuration fails every build; this bounds the wait.
# It is no lower because similar candidates spill together.
MAX_BUILDS = 16
# A guess that spills is nothing that a user can mend, and the next is about as good.
QUIET_FAILURES = 4

_reported: set[tuple[Path | None, Config]] = set()
_on_reload: list[Callable[[], object]] = []


def choose(problem: Problem, gpu: Gpu) -> Choice:
    """The best choice that its family accepts. Nothing is compiled."""
    return first_built(current(), problem, gpu, lambda choice: choice)


def serve(problem: Problem, gpu: Gpu, build: Callable[[Config], T]) -> T:
    """`build` of the best choice for which it raises no `Error`."""
    return first_built(current(), problem, gpu, lambda choice: build(choice.config))


def first_built(lookup: Lookup, problem: Problem, gpu: Gpu, build: Callable[[Choice], T]) -> T:
    """Try the choices in order. Entries that fail are reported once, if a later choice builds."""
    failed: dict[Config, tuple[Choice, Error]] = {}
    build_errors: list[Error] = []
    for choice in lookup.choices(problem, gpu):
        if choice.config in failed:
            continue
        if refusal := lookup.refusal(problem, choice.config, gpu):
            failed[choice.config] = choice, refusal
            continue
        try:
            built = build(choice)
        except Error as error:
            failed[choice.config] = choice, error
            build_errors.append(error)
            if len(build_errors) == MAX_BUILDS:
                break
            continue
        for skipped, cause in failed.values():
            if skipped.source in ("user", "shipped") or len(failed) > QUIET_FAILURES:
                _report(problem, skipped, cause)
        return built
    if build_errors:
        raise build_errors[0]
    # The last family takes the most, so its refusal is the one that says why.
    why = lookup.refusal(problem, Config([*families.families_of(problem)][-1]), gpu)
    raise Error(f"no kernel serves {spell(problem)} on {gpu.name}{f': {why}' if why else '.'}")


def tuning_folders() -> tuple[Path, ...]:
    """The folders that WARPLOOM_TUNING lists, separated as in PATH. The first has the last word."""
    names = os.environ.get("WARPLOOM_TUNING", "").split(os.pathsep)
    return tuple(Path(name).expanduser() for name in names if name)


def current() -> Lookup:
    return _load(tuning_folders())


def reload() -> None:
    """Forget the folders that were read, and what was reported of them."""
    _load.cache_clear()
    _reported.clear()
    for forget in _on_reload:
        forget()


def on_reload(forget: Callable[[], object]) -> None:
    """Have `reload` call `forget`, which drops what its owner kept of earlier choices."""
    _on_reload.append(forget)


@functools.lru_cache(4)
def _load(folders: tuple[Path, ...]) -> Lookup:
    return Lookup(folders, families, ranked=_stored_ranking)


def _stored_ranking(problem: Problem, gpu: Gpu) -> list[Config]:
    """Ranking the candidates takes longer than loading a kernel, so it too is kept on disk."""

    def ranking() -> bytes:
        configs = families.candidates(problem, gpu)
        return json.dumps([(config.family, config.as_dict()) for config in configs]).encode()

    stored = cache.fetch(("ranking", cache.SOURCE_HASH, repr((families, problem, gpu))), ranking)
    return [Config.of(family, **parameters) for family, parameters in json.loads(stored)]


def _report(problem: Problem, choice: Choice, cause: Error) -> None:
    if (choice.table, choice.config) in _reported:
        return
    _reported.add((choice.table, choice.config))
    origin = f"from {choice.table}" if choice.table else "the cost model's choice"
    advice = " Run `warploom tune` again to replace the entry." if choice.source == "user" else ""
    warnings.warn(
        f"skipping {choice.config}, {origin}, for {spell(problem)}: {cause}{advice}",
        RuntimeWarning,
        stacklevel=2,
    )
