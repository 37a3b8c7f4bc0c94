"""Round trips, the meaning of the operand swap, and a fuzz run.

`FUZZ_CASES=100000 pytest tests/workloads/test_properties.py` fuzzes for longer.
"""

import os
import random
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from workload_files import COMMAND, FILES

from warploom import workloads
from warploom.errors import Error
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.library import ACTIVATIONS
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import Entry

FUZZ_CASES = int(os.environ.get("FUZZ_CASES", "400"))
quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
sizes = st.integers(1, 70_000)
types = st.sampled_from([f32, f16, bf16, e4m3, e5m2])
labels = st.text("ab \xe9\u4e2d,;\t|\"'=#-+\n`", max_size=6).map(str.rstrip)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def problems(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    a, out = draw(types), draw(types)
    operands = {"a": a, "b": pick(e4m3, e5m2) if a.is_fp8 else a, "out": out}
    operands |= {name: pick("none", "tensor", "row") for name in ("scale_a", "scale_b")}
    tail = {name: draw(st.booleans()) for name in ("bias", "residual")}
    tail |= {"activation": pick(None, *ACTIVATIONS), "epilogue": pick(None, "-max(x, 0.5)")}
    try:
        match pick("matmul", "dot", "conv2d"):
            case "matmul":
                if a.is_fp8 and draw(st.booleans()):
                    operands |= {"scale_a": "block", "scale_b": "block"}
                tail |= {
                    key: draw(st.booleans()) for key in ("trans_a", "trans_b", "fast_accumulate")
                }
                unaligned = pick(None, "", "a", "bd", "abd")
                return Matmul(
                    *(draw(sizes) for _ in range(4)), unaligned=unaligned, **operands, **tail
                )
            case "dot":
                return Dot(draw(sizes), draw(sizes), unaligned=pick(None, "", "b"), **operands)
        groups = pick(1, 3)
        return Conv2d(
            pick(1, 7),
            draw(pairs(8, 99)),
            groups * pick(1, 8),
            groups * pick(2, 5),
            *(draw(pairs(least, 4)) for least in (1, 1, 0, 1)),
            groups,
            a,
            out,
            channels_last=draw(st.booleans()),
            extra_padding=draw(pairs(0, 1)),
            **tail,
        )
    except Error:
        reject()


@quick
@given(
    st.lists(
        st.builds(Entry, problems(), sizes, name=labels, group=labels),
        min_size=1,
        max_size=4,
        unique_by=lambda entry: entry.problem,
    )
)
def test_any_workload_survives_writing_and_reading(tmp_path, entries):
    def essence(entries):
        return [(entry.problem, entry.count, entry.name, entry.group) for entry in entries]

    workloads.write_csv(tmp_path / "out.csv", entries)
    workload = workloads.read(tmp_path / "out.csv")
    assert (essence(workload.entries), workload.warnings()) == (essence(entries), [])


@quick
@given(st.lists(st.integers(1, 6), min_size=1, max_size=40))
def test_counts_add_up_to_the_calls(read, tokens):
    entries = read("".join(COMMAND.replace("-n 48", f"-n {n}") for n in tokens)).entries
    expected = [(n, tokens.count(n)) for n in dict.fromkeys(tokens)]
    assert [(entry.problem.m, entry.count) for entry in entries] == expected


@pytest.mark.parametrize("trans_a", "NT")
@pytest.mark.parametrize("trans_b", "NT")
def test_the_row_major_problem_computes_the_same_memory(trans_a, trans_b, problem):
    def matrix(memory, rows, columns, transposed, order):
        if transposed:
            return memory.reshape((columns, rows), order=order).T
        return memory.reshape((rows, columns), order=order)

    m, n, k = 5, 3, 7
    a, b, bias = np.arange(m * k) ** 2, np.arange(k * n) + 1, np.arange(m)
    blas = (
        matrix(a, m, k, trans_a == "T", "F") @ matrix(b, k, n, trans_b == "T", "F") + bias[:, None]
    )

    p = problem(f"hipblaslt-bench -m {m} -n {n} -k {k} --transA {trans_a} --transB {trans_b}")
    ours = matrix(b, p.m, p.k, p.trans_a, "C") @ matrix(a, p.k, p.n, p.trans_b, "C") + bias

    np.testing.assert_array_equal(ours.ravel("C"), blas.ravel("F"))


_TOKEN = re.compile(r"[A-Za-z0-9]+|.", re.DOTALL)
_AWKWARD = [
    *"-=#&*!|>'\"[]{}:,;\t\n\r\\?\x00\x1b\x85\xb2\u0663\u2028\ufeff",
    *("", "0", "-1", "1e9", "nan", "9" * 5000, "null", "<<", "--", "- ", ": ", "&a ", "*a", "İ"),
]
_VOCABULARY = [token for text in FILES.values() for token in _TOKEN.findall(text)]


def damaged(text, choose):
    tokens = _TOKEN.findall(text)
    for _ in range(choose.randint(1, 4)):
        start = choose.randrange(len(tokens) + 1)
        end = start + choose.choice([0, 1, 1, 1, 2, 8, 1000])
        other_file = _TOKEN.findall(choose.choice(list(FILES.values())))
        pieces = [[choose.choice(_AWKWARD)], [choose.choice(_VOCABULARY)], tokens[start:end] * 2]
        tokens[start:end] = choose.choice([*pieces, *pieces, [], other_file])
    data = "".join(tokens).encode(choose.choice(["utf-8"] * 7 + ["utf-16"]))
    if choose.random() < 0.1:
        start = choose.randrange(len(data) + 1)
        data = data[:start] + choose.randbytes(choose.randint(1, 5)) + data[start:]
    return data


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_a_result_or_a_refusal_that_names_it(name, read, tmp_path):
    choose, outcomes = random.Random(name), set()
    for _ in range(FUZZ_CASES):
        data = damaged(FILES[name], choose)
        try:
            workload = read(data)
        except Error as error:
            messages = [str(error)]
            outcomes.add("refused")
        else:
            messages = workload.warnings()
            assert workload.entries or workload.settings or messages, data
            assert all(entry.problem.flops and entry.count for entry in workload.entries), data
            outcomes.add("read")
        for message in messages:
            assert message.startswith(f"{tmp_path}/work"), data
            assert message.isprintable() and len(message) < 1000, data
    assert outcomes == {"read", "refused"}
