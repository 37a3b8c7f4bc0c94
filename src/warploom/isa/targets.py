"""Targets: a chip, and optionally a PTX version and an optimisation level."""

import re
from dataclasses import dataclass

from warploom.errors import TargetError
from warploom.ir import Needs

Version = tuple[int, int]


@dataclass(frozen=True, slots=True)
class _Chip:
    capability: Version
    first_ptx: Version
    shared_bytes: int


_CHIPS = {
    "sm_80": _Chip((8, 0), (7, 0), 166912),
    "sm_86": _Chip((8, 6), (7, 1), 101376),
    "sm_87": _Chip((8, 7), (7, 4), 166912),
    "sm_89": _Chip((8, 9), (7, 8), 101376),
    "sm_90": _Chip((9, 0), (7, 8), 232448),
    "sm_90a": _Chip((9, 0), (8, 0), 232448),
    "sm_100": _Chip((10, 0), (8, 6), 232448),
    "sm_120": _Chip((12, 0), (8, 7), 101376),
}
_PTX_VERSIONS = [(major, minor) for major in (7, 8) for minor in range(9)] + [(9, 0)]


@dataclass(frozen=True, slots=True)
class Target:
    """With no `ptx`, the compiler's own version is used."""

    chip: str
    ptx: Version | None = None
    opt_level: int | None = None

    def __str__(self) -> str:
        if self.ptx is None and self.opt_level is None:
            return self.chip
        words = [f"features=+ptx{self.ptx[0]}{self.ptx[1]}"] if self.ptx else []
        level = [] if self.opt_level is None else [f"O={self.opt_level}"]
        return " ".join([*words, f"chip={self.chip}", *level])

    @property
    def capability(self) -> Version:
        return _CHIPS[self.chip].capability

    @property
    def shared_bytes(self) -> int:
        """The most that one block may have."""
        return _CHIPS[self.chip].shared_bytes

    def runs_on(self, capability: Version) -> bool:
        """Code for "sm_90a" runs on that chip alone; the others' PTX runs on later ones too."""
        if self.chip.endswith("a"):
            return capability == self.capability
        return capability >= self.capability

    def lack(self, needs: Needs) -> str | None:
        """What the target is missing, as "sm_90a" or "PTX 8.0"."""
        exact = needs.chip.endswith("a")
        has_chip = (
            self.chip == needs.chip if exact else self.capability >= _chip(needs.chip).capability
        )
        missing = [] if has_chip else [needs.chip]
        if self.ptx is not None and self.ptx < needs.ptx:
            missing.append(f"PTX {needs.ptx[0]}.{needs.ptx[1]}")
        return " and ".join(missing) or None

    def check_version(self) -> None:
        first = _CHIPS[self.chip].first_ptx
        if self.ptx is not None and self.ptx < first:
            raise TargetError(
                f"{self.chip} needs PTX {first[0]}.{first[1]}, and the target is {self}."
            )


def parse_target(text: str | Target) -> Target:
    """Reads "sm_90a", or MLIR's "features=+ptx80 chip=sm_90 O=3", whose `module=` is ignored."""
    if isinstance(text, Target):
        return text
    if not isinstance(text, str):
        raise TargetError(f'a target is text such as "sm_90a", not {text!r}.')
    fields: dict[str, str] = {}
    for word in text.split():
        key, _, value = word.partition("=") if "=" in word else ("chip", "", word)
        if key not in ("chip", "features", "O", "module") or key in fields:
            raise TargetError(
                f"cannot read {word!r} in the target {text!r}. Its fields are chip=, features=, "
                "O= and module=, each given once."
            )
        fields[key] = value
    if "chip" not in fields:
        raise TargetError(f"the target {text!r} names no chip, such as chip=sm_90.")
    _chip(fields["chip"])
    if fields.get("O", "3") not in ("0", "1", "2", "3"):
        raise TargetError(f"the optimisation level is 0, 1, 2 or 3, not {fields['O']!r}.")
    level = int(fields["O"]) if "O" in fields else None
    return Target(fields["chip"], _version(fields.get("features", "")), level)


def chip_for_card(capability: Version) -> str:
    """The newest chip whose code a card of this capability runs: "sm_100" for an sm_103."""
    usable = [chip for chip in _CHIPS if Target(chip).runs_on(capability)]
    if not usable:
        major, minor = capability
        raise TargetError(f"sm_{major}{minor} is not supported: the oldest chip is sm_80.")
    return usable[-1]


def _chip(name: str) -> _Chip:
    if name not in _CHIPS:
        raise TargetError(f"the chip {name!r} is not supported. Use one of {', '.join(_CHIPS)}.")
    return _CHIPS[name]


def _version(features: str) -> Version | None:
    if not features:
        return None
    match = re.fullmatch(r"\+ptx([0-9])([0-9])", features)
    if match is None or (version := (int(match[1]), int(match[2]))) not in _PTX_VERSIONS:
        raise TargetError(f"features={features} is not one PTX version from +ptx70 to +ptx90.")
    return version
