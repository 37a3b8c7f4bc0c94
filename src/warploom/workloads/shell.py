"""A command as it stands in a log or a script, split into flags."""

import re
from collections.abc import Container, Iterator, Sequence

from warploom.errors import Error
from warploom.workloads.fields import quote

# Where the shell would end the command. MIOpenDriver has a flag `-#`, which is no comment.
_END = re.compile(r"\s#|\s\d?>|[|;&<>`]")
_FLAG = re.compile(r"--?[^\d.\s-]")
_PASTED_DASHES = ("\u2010", "\u2011", "\u2012", "\u2013", "\u2014", "\u2212")


def words(command: str) -> list[str]:
    """The command's words, up to any pipe, redirection or comment, with their quotes removed."""
    return [word.strip("\"'") for word in _END.split(command, maxsplit=1)[0].split()]


def is_flag(word: str) -> bool:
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
        if not is_flag(word):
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
    return not is_flag(word)
