import json
import textwrap
from dataclasses import replace

import pytest
import yaml
from workload_files import LINEAR, LOGIC, TEMPLATE

from warploom import workloads
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import TemplateOptions


def template(kind="", config="", tuning="", size="[64, 32, 1, 16]"):
    return (
        f"Bench:\n  ProblemType: {{{kind}}}\n  TestConfig: {{{config}}}\n"
        f"  TuningParameters: {{{tuning}}}\n  ProblemSizes:\n  - {size}\n"
    )


def test_a_bare_template_has_the_defaults_of_find_exact(read):
    workload = read("Bench:\n  ProblemType:\n  ProblemSizes: [[64, 32, 2, 16]]\n")
    (entry,) = workload.entries
    assert entry.problem == Matmul(32, 64, 16, 2, f32, f32, f32, trans_a=False, trans_b=False)
    assert (entry.spelled, entry.split_k) == ("NN M=64 N=32 K=16 batch=2", (0,))
    assert workload.settings == TemplateOptions(True, False, False, 20, 100, 512, "all", None, 0)


def test_settings_become_typed_values(read):
    config = 'ColdIter: 0, Iter: "40", AlgoMethod: Heuristic, RequestedSolutions: 16, Device: 3'
    text = template(config=f"{config}, RotatingBuffer: -1", tuning="SplitK: [8, 0, 2, 8]")
    workload = read(f"{text}CreateLogic:\nUpdateGrid: {{}}\n")
    assert workload.settings == TemplateOptions(True, True, True, 0, 40, 0, "heuristic", 16, 3)
    assert workload.entries[0].split_k == (0, 2, 8)


def test_the_index_method_warns_and_searches_as_heuristic(read):
    workload = read(template(config="AlgoMethod: index, SolutionIndex: 4242"))
    assert (workload.settings.algo_method, workload.settings.requested_solutions) == (
        "heuristic",
        2,
    )
    assert "work:3: AlgoMethod: AMD's solution indices mean nothing" in workload.notes[0]


def test_later_stages_may_stand_alone(read):
    workload = read("# Bench:\nUpdateGrid: {}\n")
    assert (workload.entries, workload.warnings()) == ((), [])
    settings = workload.settings
    assert (settings.bench, settings.create_logic, settings.update_grid) == (False, False, True)


def test_the_first_template_gives_the_settings_and_each_its_splits(tmp_path):
    (tmp_path / "a").write_text(template(config="Iter: 5", tuning="SplitK: 4"))
    (tmp_path / "b").write_text(template(config="Iter: 6", tuning="SplitK: [2]"))
    workload = workloads.read([tmp_path / "a", tmp_path / "b"])
    assert (workload.settings.iterations, workload.entries[0].split_k) == (5, (2, 4))
    assert "b: its stages and TestConfig are ignored" in workload.notes[0]


@pytest.mark.parametrize(
    "form",
    [
        TEMPLATE.replace("48, 1, 320", "48, 320"),
        TEMPLATE.replace("1, 320", "1, 320, 320, 320, 768, 768"),
        TEMPLATE.replace("A: 1", "A: T").replace("B: 0", "B: N"),
        TEMPLATE.replace(": b", ": bf16_r"),
        TEMPLATE.replace("    DataTypeC: b\n", ""),
        TEMPLATE.replace("  ", "\t"),
        TEMPLATE.replace("\n  ", "\n"),  # as AMD's guide prints it
        TEMPLATE.replace("DataTypeC: b", "<<: {DataTypeC: &type b, DataTypeA: *type, UseBias: 0}"),
        "---\n" + textwrap.indent(TEMPLATE, "    ") + "---\n",
        json.dumps(yaml.safe_load(TEMPLATE)),
        yaml.safe_dump(yaml.safe_load(TEMPLATE)),
    ],
    ids=range(11),
)
def test_every_form_of_a_template_reads_alike(form, problem):
    assert problem(form) == LINEAR


def test_leading_dimensions_decide_the_alignment(problem):
    form = TEMPLATE.replace("1, 320", "1, 320, 321, 320, 768, 769")
    assert problem(form) == replace(LINEAR, unaligned="bd")


def test_the_operands_swap_with_their_types(read):
    workload = read(template("DataTypeA: fp8n, DataTypeB: b8, DataTypeD: h, TransposeB: true"))
    assert workload.entries[0].problem == Matmul(32, 64, 16, 1, e5m2, e4m3, f16, True, False)
    assert "no fnuz FP8" in workload.notes[0]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("ComputeInputDataType: d, DataTypeD: d", "float64"),
        ("ComputeInputDataType: i8, DataTypeD: i", "int8"),
        ("DataTypeA: fp8, DataTypeB: h", "different types"),
        ("ComputeDataType: h", "sums are always float32"),
    ],
)
def test_a_type_that_we_cannot_run_is_skipped(kind, cause, reason):
    assert cause in reason(template(kind))


def test_a_misspelt_key_is_pointed_out(read):
    (note,) = read(template("TransposA: true")).notes
    assert note.endswith("'TransposA' in ProblemType is ignored. Did you mean TransposeA?")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (template("DataTypeA: q"), "work:2: DataTypeA is 'q', which is not an element type"),
        (template("DataTypeC: h, DataTypeD: s"), "work:2: DataTypeC is f16 and DataTypeD is f32"),
        (template("TransposeA: maybe"), "work:2: TransposeA is 'maybe'"),
        (template("UseBias: [1]"), "work:2: UseBias is a list, and should be a single value"),
        (template(config="Iter: 0"), "work:3: Iter is 0, outside the range 1 to"),
        (template(config="AlgoMethod: best"), "work:3: AlgoMethod is 'best'"),
        (template(config="SplitK: [2]"), "work:3: SplitK is in TestConfig, and belongs in Tuning"),
        (template(tuning="SplitK: [256]"), "work:4: SplitK is 256, outside the range 0 to 255"),
        (template(size="[64, 32]"), "work:6: the size '64, 32' should be a list, [M, N, batch, K]"),
        (template(size="[64, 1, 024, 1, 8]"), "work:6: the size '64, 1, 024, 1, 8'"),
        (template(size="[64, x, 1, 8]"), "work:6: N is 'x'"),
        (template() + "ProblemSizes: []", "work:7: ProblemSizes is in the template, and belongs"),
        ("Bnech:\n  ProblemSizes: []", "work:1: the top-level keys are 'Bnech'"),
        ("Bench: [1]", "work:1: Bench is a list, and should be a mapping"),
        (LOGIC.split("- [2, 3")[0], "work:1: a logic file is a list of 12 items"),
        (LOGIC.replace("48, 1, 320", "48"), "work:8: an entry of ExactLogic should be"),
        (LOGIC.replace("Equality", "Range"), "work:12: a logic file of type 'Range' lists no"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_file_gets_the_line_the_value_and_the_cause(text, message, refusal):
    assert refusal(text).startswith(message)


def test_a_logic_file_may_be_a_mapping(problem):
    items = yaml.safe_load(LOGIC)
    parts = {"ProblemType": items[4], "Solutions": items[5], "ExactLogic": items[7]}
    assert problem(yaml.safe_dump(parts | {"LibraryType": "GridBased"}, sort_keys=False)) == LINEAR


def test_a_logic_files_leading_dimensions_are_not_read(problem):
    assert problem(LOGIC.replace("1, 320]", "1, 320, 769, 769, 321, 321]")) == LINEAR


@pytest.mark.parametrize(
    ("types", "a", "b"), [("DataType: 4", f16, f16), ("DataType: 13", e5m2, e4m3)]
)
def test_type_codes_of_a_logic_file(types, a, b, read):
    (entry,) = read(LOGIC.replace("DataType: 7,", f"{types}, UseScaleAB: Vector,", 1)).entries
    assert entry.problem == replace(LINEAR, a=a, b=b, out=bf16, scale_a="row", scale_b="row")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("DataType: 8", "int8"), ("DataType: 99", "code 99"), ("DataType: 7, Sparse: 1", "sparse")],
)
def test_a_logic_file_that_we_cannot_run_is_skipped(kind, cause, reason):
    assert cause in reason(LOGIC.replace("DataType: 7", kind, 1))
