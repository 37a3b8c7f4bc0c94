"""No type, count or call in a file is dropped, invented or guessed in silence."""

import json
from pathlib import Path

import pytest
import yaml
from workload_files import COMMAND, CUBLASLT, HIPBLASLT_TRACE, LINEAR, MIOPEN, PROFILE, TUNING_FILE

from warploom.ir.dtypes import bf16, f16, f32
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import text

SGEMM = (
    "- { rocblas_function: \"rocblas_sgemm\", transA: 'T', transB: 'N', M: 640, N: 320, K: 96, "
    "call_count: 7 }\n"
)
ROCBLAS = "./rocblas-bench -f gemm -r f32_r --transposeA N --transposeB N -m 704 -n 352 -k 88"
ROCBLAS_EX = (
    "./rocblas-bench -f gemm_strided_batched_ex --transposeA T --transposeB N -m 64 -n 32 -k 16 "
    "--alpha 1 --a_type bf16_r --lda 16 --stride_a 1024 --b_type bf16_r --ldb 16 --stride_b 512 "
    "--beta 1 --c_type f32_r --ldc 64 --stride_c 2048 --d_type f32_r --ldd 64 --stride_d 2048 "
    "--batch_count 12 --compute_type f32_r --algo 0 --solution_index 0 --flags 0\n"
)
FLOATS = {"a": f32, "b": f32, "out": f32}


def calls(workload):
    return [(entry.problem, entry.count) for entry in workload.entries]


@pytest.mark.parametrize("save", [str, lambda line: yaml.safe_dump(yaml.safe_load(line))])
def test_a_rocblas_profile_takes_its_type_from_the_function(save, read):
    workload = read(save(SGEMM))
    assert (calls(workload), workload.warnings()) == ([(Matmul(320, 640, 96, **FLOATS), 7)], [])


def test_hgemm_says_that_its_sums_differ(read):
    workload = read(SGEMM.replace("sgemm", "hgemm"))
    assert workload.entries[0].problem.a == f16 and "16-bit sums" in workload.notes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (SGEMM.replace("sgemm", "dgemm"), "float64"),
        (SGEMM.replace("sgemm", "cgemm"), "complex"),
        (SGEMM.replace("sgemm", "sgemm_batched"), "pointers"),
        (SGEMM.replace("sgemm", "sgbmv"), "only GEMMs"),
        ('- { rocblas_function: "rocblas_saxpy", N: 9, call_count: 7 }\n', "only GEMMs"),
        ("rocblas-bench -f gemv -r f32_r -m 8 -n 8 --incx 1\n", "only GEMMs"),
    ],
)
def test_other_rocblas_calls_are_listed_as_skipped(line, cause, reason):
    assert cause in reason(line)


def test_rocblas_commands_are_read_beside_hipblaslts(read):
    workload = read(f"{COMMAND}{ROCBLAS}\n{ROCBLAS_EX}")
    assert workload.warnings() == []
    assert [entry.problem for entry in workload.entries] == [
        LINEAR,
        Matmul(352, 704, 88, trans_b=False, **FLOATS),
        Matmul(32, 64, 16, 12, bf16, bf16, f32, residual=True),
    ]


def test_rocblas_bench_defaults_to_float32(problem):
    assert problem(ROCBLAS.replace("-r f32_r", "")).a == f32


def test_a_rocblas_call_logged_in_two_forms_counts_once(read):
    command = "rocblas-bench -f gemm -r s --transposeA T -m 640 -n 320 -k 96\n"
    assert [entry.count for entry in read(command * 7 + SGEMM).entries] == [7]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("rocblas_sgemm,N,N,8,8,8,1,0x10,8,0x20,8,0,0x30,8", "ROCBLAS_LAYER=2"),
        ("./hipblas-bench -f gemm -m 8", "hipblas-bench command is not read"),
        ("I! cuBLAS (v12.0) function cublasStatus_t cublasGemmEx(...) called:", "CUBLASLT_LOG"),
        ("transA,transB,M,N,K,rocblas-Gflops,us\nN,N,8,8,8,1.5,2", "state no types"),
    ],
)
def test_calls_in_a_form_that_is_not_read_are_named(line, note, read):
    workload = read(f"{COMMAND}{line}\n")
    assert calls(workload) == [(LINEAR, 1)] and note in workload.notes[0]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("- { function: matmul, M: 8, N: 8, K: 8 }", "f16 applies"),
        (PROFILE.replace("call_count", "callcount"), "Did you mean call_count?"),
        (f"12 {COMMAND}", "not read as its count"),
        (COMMAND.strip() + " --compute_input_typeA f8_r", "never converted"),
    ],
)
def test_a_default_that_stands_in_is_named(line, note, read):
    assert note in read(f"{line}\n").notes[0]


def test_counts_from_uniq_are_read(read):
    assert calls(read(f"{96:7} {COMMAND}{4:7} {COMMAND}")) == [(LINEAR, 100)]


def test_a_table_of_gemm_tune_keeps_its_types(read):
    table = "transA,transB,M,N,K,input_type,output_type,calls\nT,N,64,32,16,bf16_r,f32_r,3\n"
    assert calls(read(table)) == [(Matmul(32, 64, 16, out=f32), 3)]


def test_miopens_searches_are_not_calls(read):
    search, call = (f"MIOpen(HIP): Command [LogCmd{x}Convolution] {MIOPEN}" for x in ("Find", ""))

    called, only_searched = read(search * 2 + call), read(search * 2)

    assert [entry.count for entry in called.entries] == [1] and not called.warnings()
    assert calls(only_searched) == calls(called) and "never called" in only_searched.notes[0]


MIOPEN_LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] {MIOPEN.strip()} -t 1\n"
GELU = COMMAND.replace("--iters", "--activation_type gelu --iters")
ROCBLAS_BATCHED = (
    "./rocblas-bench -f gemm_strided_batched -r f16_r --transposeA T --transposeB N -m 64 -n 48 "
    "-k 16 --alpha 1 --lda 16 --ldb 16 --beta 1 --ldc 64 --batch_count 96\n"
)
SCALED = (
    "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,"
    "tn_64_48_160_ld_160_160_64_rw_1_bias_None\n"
)
LOGGED = {
    "command": GELU,
    "profile": PROFILE,
    "rocblas profile": SGEMM.replace("320", "48"),
    "rocblas": ROCBLAS_BATCHED,
    "rocblas ex": ROCBLAS_EX.replace("-n 32", "-n 48"),
    "cublaslt": CUBLASLT.replace("beta=0", "beta=0.5"),
    "trace": HIPBLASLT_TRACE,
    "table": TUNING_FILE,
    "untuned": "GemmTunableOp_Half_TN,tn_768_48_320_ld_320_320_768\n",
    "results": "GemmTunableOp_Half_TN,tn_768_48_320,Default,0.1\n",
    "scaled": SCALED,
    "miopen": MIOPEN_LOGGED,
}


@pytest.mark.parametrize("name", LOGGED)
def test_a_log_cut_anywhere_in_its_last_line_gives_only_its_own_problems(name, read):
    first = LOGGED[name]
    last = first.splitlines()[-1].replace("48", "24")
    before, whole = calls(read(first)), calls(read(f"{first}{last}\n"))
    assert len(whole) == 2

    for length in range(len(last) - len(last.lstrip()) + 1, len(last) + 1):
        workload = read(first + last[:length])
        if calls(workload) != whole:
            assert calls(workload) == before, last[:length]
            assert "seems cut short" in workload.notes[-1], last[:length]


def test_a_row_that_is_cut_short_is_not_taken(read):
    workload = read("m,n,k,dtype,count\n8,8,8,f16,2\n512,768,30")
    assert calls(workload) == [(Matmul(8, 8, 8, a=f16, b=f16, out=f16), 2)]
    assert "work:3: the last line, '512,768,30', has no line end" in workload.notes[0]


def test_a_row_that_is_cut_before_its_last_cell_is_named(read):
    assert "Was it cut short?" in read("m,n,k,count\n8,8,8,2\n9,9,9,").notes[0]


@pytest.mark.parametrize("rows", ["8,8,8\n9,9,9", "8,8,8,bf16\n9,9,9\n", "8,8,8,bf16\n9,9,9,bf16"])
def test_short_rows_and_a_missing_line_end_are_fine_apart(rows, read):
    workload = read(f"m,n,k,dtype\n{rows}")
    assert (len(workload.entries), workload.warnings()) == (2, [])


def test_a_quote_in_a_comment_opens_no_cell(read):
    workload = read('m,n,k\n# old,"16\n8,8,8\n# end"\n32,32,32\n')
    assert calls(workload) == [(Matmul(8, 8, 8), 1), (Matmul(32, 32, 32), 1)]


@pytest.mark.parametrize("glue", [",", ", ", "\t", " "])
def test_a_long_line_of_numbers_above_a_log_is_passed_over(glue, problem):
    # In quadratic time this would take ten minutes.
    assert problem(glue.join(map(str, range(200_000))) + "\n" + COMMAND) == LINEAR


@pytest.mark.parametrize("name", ["gr\xf6\xdfe", "\u20ac 3\xd73", "caf\xe9", "\u2013"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("rows_above", [0, 1, 900])
def test_a_label_keeps_its_letters(name, encoding, rows_above, read):
    table = "name,m,n,k\n" + "a,1,1,1\n" * rows_above + f"{name},8,8,8"
    for end in ("", "\n", "\r\n"):
        assert read((table + end).encode(encoding)).entries[-1].name == name


def test_a_label_past_the_sample_that_cannot_be_decoded_is_named(read, monkeypatch):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 64)
    workload = read(("name,m,n,k\n" + "a,1,1,1\n" * 20 + "caf\xe9,8,8,8\n").encode("cp1252"))
    assert workload.entries[-1].problem == Matmul(8, 8, 8) and "UTF-8" in workload.notes[0]


@pytest.mark.parametrize("pattern", ["0_Bench/*dot*", "1_LogicYaml/*"])
@pytest.mark.parametrize(
    "save",
    [
        lambda data: "# mine\n---\n" + json.dumps(data, indent=1),
        lambda data: json.dumps(dict(reversed(data.items()))),
        lambda data: json.dumps(data, sort_keys=True),
        yaml.safe_dump,
    ],
)
def test_a_tuning_folders_file_reads_alike_once_saved_again(pattern, save, read):
    (path,) = (Path(__file__).parents[1] / "fixtures" / "tuning_format_1").glob(pattern)
    assert calls(read(save(json.loads(path.read_text())))) == calls(read(path.read_text()))


def test_a_row_of_units_under_a_header_is_passed_over(problem):
    header, row = TUNING_FILE.splitlines(keepends=True)[1:]
    assert problem(header + "-," * 10 + "us,-\n" + row) == LINEAR


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (f"{COMMAND.strip()}; {ROCBLAS}\n", "the rocblas-bench command is not read"),
        ("m,n,k,dtype,count\n512,768,30", "Was it cut short?"),
        ('m,n,k,name\n4,4,4,"a\n8,8,8,b\n9,9,9,c"\n', "look like rows"),
    ],
)
def test_what_may_hide_or_cut_a_problem_is_named(content, note, read):
    workload = read(content)
    assert len(workload.entries) == 1 and note in workload.notes[0]
