"""Instructions made ready for a warp to follow: what each reads, computes and overwrites."""

import contextlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from warploom.diagnosis.chips import WARP_THREADS, Chip
from warploom.diagnosis.opcodes import Cost, cost_of, width_bytes
from warploom.diagnosis.registers import (
    Reader,
    RegisterFile,
    Value,
    address_reader,
    collapsed,
    flags,
    lanes_where,
    reader,
    spread,
)
from warploom.diagnosis.sass import SassInstruction
from warploom.diagnosis.semantics import GAP, following, is_predicate, meaning_of

_ORDINARY_MAGNITUDES = 1e-20, 1e5

Collective = Callable[[RegisterFile, int], Mapping[str, Value]]
"""An instruction that needs more than one thread's registers. Given the lanes, what it writes."""

_BRANCHES = ("BRA", "BRX", "BRXU", "JMP", "JMX", "EXIT", "CALL", "RET")
_WRITE_NOTHING = ("BAR", "WARPSYNC", "NANOSLEEP", "BREAK", "BSSY", "BSYNC", "YIELD", "DEPBAR")
_ADDRESS = re.compile(r".*\[([^\[\]]+)\]")
_REGISTER = re.compile(r"U?R(\d+|Z)")


@dataclass(frozen=True, slots=True)
class DecodedInstruction:
    """With neither a `function` nor a `collective`, the `outputs` become unknown.

    The `inputs` of a branch are its conditions. `conditions` names the predicates that are read,
    and `decides` those that are written.
    """

    instruction: SassInstruction
    cost: Cost
    guard: Reader | None = None
    inputs: Sequence[Reader] = ()
    outputs: Sequence[str] = ()
    function: Callable[..., tuple[int, ...]] | None = None
    collective: Collective | None = None
    address: Reader | None = None
    expected_bytes: Reader | None = None  # that an mbarrier is told will arrive
    conditions: Sequence[str] = ()
    decides: Sequence[str] = ()
    branches: bool = False


def prepare(instruction: SassInstruction, chip: Chip) -> DecodedInstruction:
    cost = cost_of(instruction, chip)
    if instruction.opcode in _BRANCHES:
        tested = [*filter(None, [instruction.guard]), *filter(is_predicate, instruction.operands)]
        readers = [reader(name) for name in tested]
        return DecodedInstruction(
            instruction, cost, None, readers, conditions=_names(tested), branches=True
        )
    meaning = meaning_of(instruction)
    outputs = meaning.outputs if meaning else _overwritten(instruction)
    inputs = meaning.inputs if meaning else ()
    rule = _COLLECTIVES.get(instruction.opcode)
    return DecodedInstruction(
        instruction,
        cost,
        guard=reader(instruction.guard) if instruction.guard else None,
        inputs=[reader(name) for name in inputs],
        outputs=outputs,
        function=meaning.function if meaning else None,
        collective=rule(instruction, outputs) if rule else None,
        address=_address(instruction, wide=cost.kind == "global") if cost.width_bytes else None,
        expected_bytes=reader(instruction.operands[-1]) if _expects(instruction) else None,
        conditions=_names(inputs),
        decides=_names(outputs),
    )


def _expects(instruction: SassInstruction) -> bool:
    arrives = instruction.opcode == "SYNCS" and instruction.has("ARRIVE")
    return arrives and not instruction.has("A1T0", "ART0", "A0TX")


def _names(operands: Sequence[str]) -> list[str]:
    return [name.lstrip("!") for name in operands if is_predicate(name) and name[-1] != "T"]


def _address(instruction: SassInstruction, wide: bool = False) -> Reader:
    """That of the last memory operand, which for cp.async is the global one."""
    found = [match[1] for match in map(_ADDRESS.fullmatch, instruction.operands) if match]
    return address_reader(found[-1], wide) if found else lambda registers: None


def _overwritten(instruction: SassInstruction) -> list[str]:
    """The predicates that lead the operands, and the registers that follow them."""
    opcode, operands = instruction.opcode, list(instruction.operands)
    if opcode in _WRITE_NOTHING:
        return []
    names: list[str] = []
    while operands and is_predicate(operands[0]) and len(names) < 2:
        names.append(operands.pop(0))
    gaps = [name + GAP for name in names]
    if operands and _REGISTER.fullmatch(operands[0]) and not opcode.endswith(("SETP", "CHK", "P2")):
        wide = opcode[0] == "D" or instruction.has("WIDE") or opcode == "CS2R"
        narrows = opcode in ("F2F", "F2I", "I2F") and instruction.modifiers[:1] == ("F32",)
        words = 2 if wide else 1 if narrows else max(width_bytes(instruction) // 4, 1)
        names += [following(operands[0], word) for word in range(words)]
    return names + gaps


def _settled(flag: int) -> Callable[[SassInstruction, Sequence[str]], Collective]:
    def rule(instruction: SassInstruction, outputs: Sequence[str]) -> Collective:
        results = {name: flag if is_predicate(name) else None for name in outputs}
        return lambda registers, lanes: results

    return rule


def _range_check(instruction: SassInstruction, outputs: Sequence[str]) -> Collective:
    """Maths functions send huge and tiny numbers down slow paths, which ordinary data skips."""
    first, _, value, bound, also = instruction.operands
    order = getattr(operator, instruction.modifiers[0][:2].lower(), None)
    results: dict[str, Value] = {}
    with contextlib.suppress(ValueError):
        least, most = _ORDINARY_MAGNITUDES
        is_extreme = 0 < float(bound) < least or float(bound) > most
        if is_extreme and order and value[0] == "|" and also == "PT" and instruction.has("AND"):
            results[first] = int(order(1, float(bound)))
    return lambda registers, lanes: results


def _elect(instruction: SassInstruction, outputs: Sequence[str]) -> Collective:
    return lambda registers, lanes: {
        name: flags(lanes & -lanes) if is_predicate(name) else None for name in outputs
    }


def _shuffle(instruction: SassInstruction, outputs: Sequence[str]) -> Collective:
    within, destination, *sources = instruction.operands
    mode, readers = instruction.modifiers[0], [reader(source) for source in sources]

    def source_lane(lane: int, step: int, bounds: int) -> tuple[int, int]:
        segment = bounds >> 8 & 31
        first = lane & segment
        edge = first | bounds & 31 & ~segment
        moves = {"UP": lane - step, "DOWN": lane + step, "BFLY": lane ^ step}
        source = moves.get(mode, first | step & ~segment)
        valid = source >= edge if mode == "UP" else source <= edge
        return source if valid else lane, int(valid)

    def shuffle(registers: RegisterFile, lanes: int) -> Mapping[str, Value]:
        value, steps, bounds = (read(registers) for read in readers)
        if steps is None or bounds is None or (value is None and within == "PT"):
            return {}
        steps = tuple(step & 31 for step in spread(steps))
        found = list(map(source_lane, range(WARP_THREADS), steps, spread(bounds)))
        moved = None if value is None else collapsed([spread(value)[at] for at, _ in found])
        return {destination: moved, within: collapsed([valid for _, valid in found])}

    return shuffle


def _vote(instruction: SassInstruction, outputs: Sequence[str]) -> Collective:
    *ballot, result, source = instruction.operands

    def vote(registers: RegisterFile, lanes: int) -> Mapping[str, Value]:
        flag = reader(source)(registers)
        if flag is None:
            return dict.fromkeys([*ballot, result])
        votes = lanes_where(flag) & lanes
        same = votes == lanes or (instruction.has("EQ") and not votes)
        return {
            **dict.fromkeys(ballot, votes),
            result: int(bool(votes) if instruction.has("ANY") else same),
        }

    return vote


def _stack(instruction: SassInstruction, outputs: Sequence[str]) -> Collective:
    """A loop's counter or an address may be among what is spilled."""
    where, words = _address(instruction), width_bytes(instruction) // 4
    loads = instruction.opcode == "LDL"
    held = [following(instruction.operands[0 if loads else -1], word) for word in range(words)]

    def move(registers: RegisterFile, lanes: int) -> Mapping[str, Value]:
        address = where(registers)
        if not isinstance(address, int):
            return {}
        slots = [f"stack {address + 4 * word}" for word in range(words)]
        pairs = zip(held, slots, strict=True) if loads else zip(slots, held, strict=True)
        return {to: reader(source)(registers) for to, source in pairs}

    return move


_COLLECTIVES: dict[str, Callable[[SassInstruction, Sequence[str]], Collective]] = {
    "SYNCS": _settled(1),  # the mbarrier is ready
    "USETMAXREG": _settled(1),  # the registers are granted
    "FCHK": _settled(0),  # the division needs no slow path
    "FSETP": _range_check,
    "ELECT": _elect,
    "SHFL": _shuffle,
    "VOTE": _vote,
    "VOTEU": _vote,
    "LDL": _stack,
    "STL": _stack,
}
