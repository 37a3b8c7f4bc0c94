import collections
import hashlib
from pathlib import Path

from benchmarks.correctness.random_cases import draw_batch
from benchmarks.speed.table import APART_TARGETS, TARGETS
from benchmarks.speed.untuned import draw_rows
from warploom import workloads
from warploom.library import to_record
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul

SUITE = workloads.read(sorted((Path(__file__).parents[2] / "benchmarks" / "suite").glob("*.csv")))


def test_each_group_of_the_suite_has_a_target():
    assert {entry.group for entry in SUITE.entries} <= {*TARGETS, *APART_TARGETS}


def test_the_untuned_problems_are_aligned_and_none_is_a_layer_of_the_suite():
    def layer(p):
        if isinstance(p, Conv2d):
            return p.size, p.in_channels, p.out_channels, p.filter, p.stride
        return p

    problems = [row.problem for row in draw_rows()]

    assert collections.Counter(p.op for p in set(problems)) == {
        "matmul": 100,
        "conv2d": 30,
        "attention": 30,
    }
    assert not any(p.unaligned for p in problems if isinstance(p, Matmul))
    assert not set(map(layer, problems)) & {layer(entry.problem) for entry in SUITE.entries}


def test_the_untuned_problems_are_those_drawn_before_any_was_timed():
    sizes = repr([(row.problem.flops, row.problem.bytes_moved) for row in draw_rows()])

    assert hashlib.sha256(sizes.encode()).hexdigest()[:16] == "9f6b187c88657b0d"


def test_the_random_problems_vary_every_field():
    values = collections.defaultdict(set)
    for number in range(250):
        record = to_record(draw_batch(0, number, 4096)[0].problem)
        for name, value in record.items():
            values[record["op"], name].add(str(value))

    constant = {name for (_, name), seen in values.items() if len(seen) == 1}
    assert constant == {"op", "epilogue"}  # the function is a field of the case
    assert len(values["matmul", "a"]) == len(values["matmul", "out"]) == 5
