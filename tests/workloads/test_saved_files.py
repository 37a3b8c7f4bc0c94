"""Every format, however it was saved; and the limits."""

import gzip
import os
import tracemalloc

import pytest
from workload_files import COMMAND, CSV, CUBLASLT, FILES, LINEAR, LOGS, MIOPEN, TEMPLATE

from warploom import workloads
from warploom.errors import Error
from warploom.workloads import text, workload, yaml_tree

SAVED = {
    "utf-8 mark": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.encode("utf-16"),
    "utf-16 with no mark": lambda s: s.encode("utf-16-le"),
    "utf-16 big-endian": lambda s: s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "windows-1252": lambda s: f"# gr\xf6\xdfe\n{s}".encode("cp1252"),
    "rotated, with zeros in front": lambda s: bytes(5001) + s.encode(),
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "cr": lambda s: s.replace("\n", "\r"),
    "no last newline": lambda s: s.rstrip(),
    "blank lines": lambda s: "\n  \n" + s.replace("\n", "\n\n"),
    "colours": lambda s: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in s.splitlines()),
    "markdown fence": lambda s: f"```text\n{s}```\n",
    "a command in a comment": lambda s: f"# hipblaslt-bench -m 8\n# M, N, batch, K\n{s}",
}


@pytest.mark.parametrize("name", [name for name in FILES if name != "miopen"])
def test_every_format_states_the_same_linear_layer(name, problem):
    assert problem(FILES[name]) == LINEAR


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name, way, problem):
    assert problem(SAVED[way](FILES[name])) == problem(FILES[name])


@pytest.mark.parametrize("name", [name for name in FILES if name != "miopen"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_letter_case_does_not_matter(name, case, problem):
    assert problem(case(FILES[name])) == LINEAR


@pytest.mark.parametrize("name", ["csv", "tuning", "tunableop"])
@pytest.mark.parametrize("delimiter", [";", "\t", ", "])
def test_tables_take_other_delimiters_and_a_title(name, delimiter, problem):
    assert problem("Shapes of our model, v2\n\n" + FILES[name].replace(",", delimiter)) == LINEAR


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("prefix", ["(Worker pid=7) ", "2025-01-02 03:04:05,678 INFO [rank0]: "])
def test_log_prefixes_and_unrelated_lines_are_passed_over(name, prefix, problem):
    lines = [
        "Bench: starting",
        "sh: hipblaslt-bench: not found",
        *["loading {'shard': 1}"] * 1200,
        *LOGS[name].splitlines(),
        "done, 3 steps",
    ]
    assert problem("".join(f"{prefix}{line}\n" for line in lines)) == problem(LOGS[name])


def test_one_log_may_mix_libraries(read):
    entries = read(MIOPEN + COMMAND + MIOPEN + CUBLASLT).entries
    assert [(entry.problem.op, entry.count) for entry in entries] == [("conv2d", 2), ("matmul", 2)]


def test_duplicates_merge_across_files_and_keep_the_first_spelling(tmp_path):
    (tmp_path / "a").write_text(COMMAND * 3)
    (tmp_path / "b").write_text(CSV)
    (entry,) = workloads.read([tmp_path / "a", tmp_path / "b"]).entries
    assert (entry.count, entry.spelled, entry.column_major) == (4, "TN M=768 N=48 K=320", True)
    assert (entry.name, entry.source) == ("qkv", f"{tmp_path}/a:1")


def test_a_pipe_can_be_read():
    reading, writing = os.pipe()
    os.write(writing, TEMPLATE.encode())
    os.close(writing)
    try:
        assert workloads.read(f"/dev/fd/{reading}").entries[0].problem == LINEAR
    finally:
        os.close(reading)


def test_memory_follows_the_problems_and_not_the_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 4096)

    def peak_bytes(calls):
        # The stride makes every line new, though the problem is the same.
        lines = (f"hipblaslt-bench -m 64 --stride_a {8 * call}\n" for call in range(calls))
        (tmp_path / "log").write_text("".join(lines))
        tracemalloc.start()
        (entry,) = workloads.read(tmp_path / "log").entries
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert entry.count == calls
        return peak

    assert peak_bytes(4500) < 1.5 * peak_bytes(1500)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "work: the file is empty"),
        ("\nDear diary\n", "work:2: found no problems in this file, which starts 'Dear diary'"),
        (gzip.compress(CSV.encode(), mtime=0), "compressed with gzip"),
        (b"PK\x03\x04", "Save the table as CSV"),
        ("include: common.yaml\nTests:\n- name: x\n", "test-suite YAML"),
        ("Bench:\n  ProblemSizes: [[1, 2\n", "work:2: 'ProblemSizes: [[1, 2' is not valid YAML"),
        ("Bench:\n  a: 1\n\tb: 2\n", "Line 3 is indented with a tab"),
        ("Bench:\n  a: \x07\n", "work:2: YAML does not allow the character '\\x07'"),
        ("Bench:\nBench:\n", "work:2: the key 'Bench' is already on line 1"),
        ("Bench:\n---\nBench:\n", "work:3: a second YAML document"),
        ("Bench: &a [*a]\n", "work:1: the alias '*a' names no finished anchor"),
        ("Bench: " + "[" * 40 + "]" * 40, "work:1: the nesting is deeper than the limit of 32"),
        ("hipblaslt-bench " + "-v " * 30_000, "work:1: the call is longer than the limit"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_file_that_cannot_be_read_gets_the_cause(content, message, refusal):
    assert message in refusal(content)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(Error, match=r"nothing\.csv: No such file"):
        workloads.read(tmp_path / "nothing.csv")
    with pytest.raises(Error, match="this is a folder"):
        workloads.read(tmp_path)


@pytest.mark.parametrize("level", ["[{0}]", "{{<<: [{0}]}}"])
def test_an_alias_bomb_is_refused_before_it_grows(level, refusal):
    lines = ["Bench:", "  a0: &a0 {x: 1}"]
    lines += [f"  a{i}: &a{i} " + level.format(f"*a{i - 1}, " * 10) for i in range(1, 30)]
    assert "work:9: with its aliases expanded, the file is past" in refusal("\n".join(lines))


def test_a_yaml_tag_runs_nothing(read, tmp_path):
    workload = read(f"{TEMPLATE}Note: !!python/object/apply:os.mkdir ['{tmp_path}/made']\n")
    assert "unknown key 'Note'" in workload.notes[0]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("module", "limit", "value", "content"),
    [
        (text, "MAX_FILE_BYTES", len(CSV), CSV),
        (text, "MAX_LINE_CHARACTERS", len(COMMAND), COMMAND),
        (yaml_tree, "MAX_CHARACTERS", len(TEMPLATE), TEMPLATE),
        (workload, "MAX_DISTINCT", 2, "m,n,k\n1,1,1\n2,2,2\n1,1,1\n"),
    ],
    ids=["file", "line", "yaml", "problems"],
)
def test_each_limit_admits_its_value_and_no_more(
    module, limit, value, content, read, refusal, monkeypatch
):
    monkeypatch.setattr(module, limit, value)
    assert read(content).entries
    monkeypatch.setattr(module, limit, value - 1)
    assert "limit" in refusal(content)
