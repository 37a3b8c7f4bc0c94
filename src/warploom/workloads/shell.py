"""A command as it stands in a log or a script, split into flags."""

import re
from collections.abc import Container, Iterator, Sequence

from warploom.errors import Error
from warploom.workloads.fields import quote

# MIOpenDriver has a flag `-#`, which is no comment.
_COMMENT = re.compile(r"\s#")
_END = re.compile(r"\s\d?>|[|;&<>`]")
_FLAG = re.compile(r"--?[^\d.\s-]")
_PASTED_DASHES = ("\u2010", "\u2011", "\u2012", "\u2013", "\u2014", "\u2212")


def commands(text: str, program: re.Pattern[str]) -> Iterator[list[str]]:
    """The arguments of each run of the program on a line, given what follows its first name.

    Quotes are removed, and a pipe, a redirection or a comment ends the arguments.
    """
    for command in program.split(_COMMENT.split(text, maxsplit=1)[0]):
        words = (word.strip("\"'") for word in _END.split(command, maxsplit=1)[0].split())
        yield [word for word in words if word]


def flag_names(line: str) -> list[str]:
    """The words of a line that are flags, in order."""
    return [word.partition("=")[0] for word in line.split() if _is_flag(word)]


def stops_early(line: str, earlier: str) -> bool:
    """Whether a command has the first flags of an earlier one, and lacks the rest."""
    own, others = flag_names(line), flag_names(earlier)
    return len(own) < len(others) and own == others[: len(own)]


def ends_inside_type(line: str) -> bool:
    """Whether a logged command stops in the value of --compute_type, such as `f32_r`."""
    words = line.split()
    return words[-2:-1] == ["--compute_type"] and not words[-1].endswith(("_r", "_c"))


def _is_flag(word: str) -> bool:
    """Whether a word is a flag. A negative number is not."""
    return _FLAG.match(word) is not None


def flags(
    arguments: Sequence[str], switches: Container[str] = ()
) -> Iterator[tuple[str | None, str | None]]:
    """Each flag with its value, if it has one, and each other word as the value of no flag.

    `switches` are flags, in lower case, that take the next word only if it is a setting.
    """
    position = 0
    while position < len(arguments):
        word = arguments[position]
        position += 1
        if word.startswith(_PASTED_DASHES):
            raise Error(f"{quote(word)} starts with a typographic dash. Type a plain - or --.")
        if not _is_flag(word):
            yield None, word
        elif "=" in word:
            flag, value = word.split("=", 1)
            yield flag, value.strip("\"'")
        elif word[2:].isdecimal() and word[1] != "-":
            yield word[:2], word[2:]
        elif position < len(arguments) and _is_value(arguments[position], word.lower() in switches):
            yield word, arguments[position]
            position += 1
        else:
            yield word, None


def _is_value(word: str, of_switch: bool) -> bool:
    if of_switch:
        return word.isdecimal() or word.lower() in ("true", "false", "s", "v")
    return not _is_flag(word)
