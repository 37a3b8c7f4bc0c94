"""The schedule as a value, and the reference page."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
from steps import floats, matmul, refusal, small_matmul

import warploom as wl
from warploom import isa

DOCS = Path(__file__).parents[2] / "docs"


def test_a_step_leaves_its_schedule_as_it_was():
    s = small_matmul()
    printed = str(s)

    later = s.split("i", 2)

    assert (str(s), s.steps, len(later.steps)) == (printed, (), 1)
    with pytest.raises(AttributeError):
        s.proc = later.proc


def test_the_printed_steps_replay_and_the_printed_program_traces_back():
    s = small_matmul(4, 4, 4).split("i", 3, into=("tile", "row")).bind("tile", "block.x")
    s = s.cache_read("b", "shared", at="tile").tensorize("b_shared_1", isa.cp_async)
    s = s.set_layout("b_shared", row_padding=4).rfactor("k", name="parts")
    steps = re.findall(r"^# (s = .*)$", str(s), re.MULTILINE)
    names = {"wl": wl, "isa": isa, "s": small_matmul(4, 4, 4)}

    exec("\n".join([str(s), *steps]), names)

    assert len(steps) == 6
    assert names["s"].proc == s.proc
    assert str(names["matmul"].trace()) == str(s.proc)


def test_a_wrong_name_is_answered_with_the_right_ones():
    s = small_matmul().split("i", 2, into=("tile", "row"))

    assert "(did you mean 'row'?). The loops are: tile, row, j, k." in refusal(s.unroll, "rows")
    assert "The buffers are: a, b, c." in refusal(s.cache_read, "A", "shared")
    assert "is taken" in refusal(s.split, "j", 2, into=("row", "column"))
    assert "cannot be a name" in refusal(s.split, "j", 2, into=("j.outer", "j.inner"))


def test_steps_apply_to_traced_sequential_programs():
    @wl.kernel
    def explicit(x):
        isa.launch(1, threads=32)
        for i in wl.loops(i=2):
            x[i, isa.thread_index()] = 0

    assert "is explicit" in refusal(wl.Schedule(explicit.trace(floats(2, 32))).unroll, "i")
    with pytest.raises(wl.ScheduleError, match=r"kernel\.trace"):
        wl.Schedule(matmul)


def test_the_reference_has_an_example_of_each_step():
    text = "".join((DOCS / page).read_text() for page in ("scheduling.md", "hopper-schedules.md"))
    sections = dict(re.findall(r"^##+ (\w+)\n(.*?)(?=^##|\Z)", text, re.MULTILINE | re.DOTALL))
    steps = [n for n, _ in inspect.getmembers(wl.Schedule, inspect.isfunction) if n[0] != "_"]

    assert [step for step in steps if f".{step}(" not in sections.get(step, "")] == []


class _Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        """The page names its own file and lines, and doctest has others."""
        want, got = (re.sub(r"(?m)^  \S.*?:\d+   ", "", text) for text in (want, got))
        return super().check_output(want, got, optionflags)


def test_the_references_examples_print_what_it_shows():
    examples = []
    for block in re.findall(r"(?ms)^```pycon\n(.*?)^```", (DOCS / "scheduling.md").read_text()):
        marked = re.sub(r"(?m)^\n", "<BLANKLINE>\n", block)
        examples += doctest.DocTestParser().get_examples(marked)
    runner = doctest.DocTestRunner(_Checker(), verbose=False)

    result = runner.run(doctest.DocTest(examples, {"__name__": "page"}, "page", None, 0, None))

    assert (result.failed, result.attempted > 40) == (0, True)
