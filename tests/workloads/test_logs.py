"""hipblaslt-bench's commands, profiles and tables; the two traces; TunableOp; MIOpenDriver."""

from dataclasses import replace

import pytest
import yaml
from workload_files import (
    COMMAND,
    CUBLASLT,
    HIPBLASLT_TRACE,
    LINEAR,
    MIOPEN,
    PROFILE,
    TUNING_FILE,
    TUNING_HEADER,
    TUNING_ROW,
)

from warploom.errors import Error
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.operators.conv.gradient.problem import InputGradient, WeightGradient
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import TemplateOptions, parse_bench_flags

BENCH = "hipblaslt-bench -m 64 -n 32 -k 16 "
PLAIN = Matmul(32, 64, 16, a=f16, b=f16, out=f16, trans_b=False)
CONV = Conv2d(6, (40, 30), 24, 48, (3, 5), padding=(1, 2), channels_last=False)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        ("--transB C", {"trans_a": True}),
        ("--transA=T --batch_count 3", {"trans_b": True, "batch": 3}),
        ("-r s", {"a": f32, "b": f32, "out": f32}),
        ("--a_type f8_r --b_type bf8_r --c_type bf16_r", {"a": e5m2, "b": e4m3, "out": bf16}),
        ("--beta -0.5 --alpha 2", {"residual": True}),
        ("--bias_type f16_r --bias_source b", {}),
        ("--bias_vector --activation_type gelu", {"bias": True, "activation": "gelu_tanh"}),
        ("--activation_type swish", {"activation": "silu"}),
        ("--scaleA 2 --scaleB", {"scale_a": "tensor", "scale_b": "row"}),
        ("--scaleA s --scaleB v", {"scale_a": "row", "scale_b": "tensor"}),
        ("--lda 65", {"unaligned": "b"}),
        ("--ldb 17 --ldd 66", {"unaligned": "ad"}),
        ("--lda 3 --stride_a 1025", {}),
        ("--batch_count 2 --stride_a 1025", {"batch": 2, "unaligned": "b"}),
        ("\\\n  --transA T \\\n  -i 5", {"trans_b": True}),
        ("2>&1 | tee -a out.txt", {}),
        ("# --transA T", {}),
    ],
)
def test_a_command_states_its_problem(flags, changes, problem):
    assert problem(BENCH + flags) == replace(PLAIN, **changes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-r f64_r --compute_type f64_r", "float64"),
        ("-r i8_r", "int8"),
        ("-r f32_c", "complex"),
        ("--grouped_gemm -m 128", "grouped"),
        ("--gradient", "gradient"),
        ("--use_e", "auxiliary"),
        ("--batch_mode 1", "pointers"),
        ("--bias_vector --bias_source b", "length N"),
        ("--activation_type clamp", "clamp"),
        ("-r f8_r --scaleA 3 --scaleB 3", "microscaling mode 3"),
        ("--batch_count 0", "empty"),
    ],
)
def test_a_command_that_we_cannot_run_is_skipped(flags, cause, reason):
    assert cause in reason(BENCH + flags)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (BENCH + "--new_flag 7", "the unknown flag '--new_flag' is ignored with its value."),
        (BENCH + "--tranA T", "Did you mean --transa?"),
        (BENCH + "--compute_type xf32_r", "TF32 is never used"),
        (BENCH + "--scaleD", "scales on C and D are left out"),
        ("transA,transB,m,n,k\nN,N,64,32,16", "has no a_type or b_type or d_type"),
        ("transA,transB,m,n,k,a_type,c_type\nN,N,64,32,16,h,h", "has no b_type:"),
    ],
)
def test_what_is_read_differently_gets_a_note(text, note, read):
    workload = read(text)
    assert workload.entries[0].problem == PLAIN
    assert note in workload.notes[0]


def test_a_table_may_have_its_header_in_words_and_a_total_below(problem):
    header = TUNING_HEADER.replace("trans", "Trans ").replace("_", " ").title()
    assert "Trans A,Trans B,Batch Count" in header
    assert problem(f"{header}{TUNING_ROW}Total,,1,768,48,320,,,,1,9.5,304\n") == LINEAR


def test_two_commands_on_a_line_are_both_read(read):
    entries = read(f"{BENCH}> a.txt && ./hipblaslt-bench -m 8\n").entries
    assert [entry.spelled for entry in entries] == ["NN M=64 N=32 K=16", "NN M=8 N=128 K=128"]


def test_skipped_calls_merge_and_the_rest_goes_on(read):
    workload = read(f"{BENCH}-r d\n{COMMAND}" * 3)
    assert [entry.count for entry in workload.entries] == [3]
    (warning,) = workload.warnings()
    assert warning.endswith(
        "work:1: skipped NN M=64 N=32 K=16 (3 calls): float64 is not supported."
    )


def test_a_call_logged_in_several_forms_counts_once(read):
    profile = PROFILE.replace("call_count: 1", "call_count: 2")
    # Some versions leave the bias out of one form.
    trace = HIPBLASLT_TRACE.replace("EPILOGUE_BIAS", "EPILOGUE_DEFAULT")
    (entry,) = read((trace + COMMAND) * 2 + profile).entries
    assert (entry.problem, entry.count) == (LINEAR, 2)


def test_a_call_seen_in_one_form_only_is_kept(read):
    assert len(read(HIPBLASLT_TRACE + COMMAND.replace("bf16_r", "f16_r")).entries) == 2


def test_a_profile_keeps_its_counts_despite_empty_pairs(read):
    line = PROFILE.replace("call_count: 1", ": , : , solution_Name: x, call_count: 96")
    (entry,) = read(line * 2).entries
    assert (entry.problem, entry.count) == (LINEAR, 192)


@pytest.mark.parametrize("flow", [False, None])
def test_a_profile_written_again_by_a_yaml_tool_reads_alike(flow, problem):
    assert problem(yaml.safe_dump(yaml.safe_load(PROFILE), default_flow_style=flow)) == LINEAR


def test_each_row_of_a_tuning_file_follows_the_nearest_header(read):
    entries = read(TUNING_FILE + "k,n,m,transB,transA,a_type\n16,32,64,N,N,f16_r\n").entries
    assert [entry.problem for entry in entries] == [LINEAR, PLAIN]


def test_a_tuning_file_with_no_headers_has_the_classic_columns(problem):
    row = (
        "T,N,0,1,768,48,320,1,320,0,0,320,0,768,0,768,0,bf16_r,bf16_r,bf16_r,bf16_r,f32_r,"
        "0,0,0,0,0,none,1,bf16_r,512,1.5,2.5,3.5,77,gfx942:xnack-,304"
    )
    assert problem(f"Git Version: abc\n    {row}\n") == LINEAR


def test_the_candidates_of_one_bench_run_count_once(read):
    header = TUNING_HEADER.strip()
    rows = [
        f"[{i}]:{header}\n{TUNING_ROW.replace('9.5', str(i))}    --kernel name: k\n"
        for i in range(3)
    ]
    (entry,) = read(f"{COMMAND}Is supported 3\n{''.join(rows)}Winner: \n{rows[1]}").entries
    assert (entry.problem, entry.count) == (LINEAR, 1)


def trace(*replacements):
    text = CUBLASLT
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return text


def computing(fields):
    return trace(("epilogue=EPILOGUE_BIAS", fields), ("R_16BF rows=320", "R_8F_E4M3 rows=320"))


def test_only_traces_of_products_count(read):
    others = [trace(("[Trace]", "[Api]")), trace(("Matmul]", "MatmulAlgoGetHeuristic]"))]
    typed = trace(("cublasLtMatmul", "cublasLtTSTMatmul"), ("0X100", "0X900"))
    (entry,) = read("".join([*others, CUBLASLT, typed])).entries
    assert entry.count == 2


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ("aScalePointer=0x0", {}),
        (
            "aScalePointer=0x10 fastAccumulationFlag=1",
            {"scale_b": "tensor", "fast_accumulate": True},
        ),
        ("bScalePointer=0x10 bScaleMode=OUTER_VEC_32F", {"scale_a": "row"}),
        (
            "aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F",
            {"scale_a": "block", "scale_b": "block"},
        ),
        ("epilogue=EPILOGUE_GELU_BIAS", {"bias": True, "activation": "gelu_tanh"}),
    ],
)
def test_a_trace_states_scales_and_epilogues(fields, changes, problem):
    assert problem(computing(fields)) == replace(Matmul(48, 768, 320, a=e4m3, b=e4m3), **changes)


@pytest.mark.parametrize(("pointer", "residual"), [("C=0X300", True), ("C=0X0", False)])
def test_an_unknown_beta_reads_c_if_there_is_one(pointer, residual, problem):
    assert problem(trace(("beta=0", "beta=?"), ("C=0X300", pointer))).residual == residual


def test_a_row_major_operand_is_a_transposed_one(problem):
    stored = "rows=768 cols=320 ld=320 order=ORDER_ROW"
    assert problem(trace(("rows=320 cols=768 ld=320", stored), (" transa=OP_T", ""))) == LINEAR


def test_a_wholly_row_major_call_is_not_swapped(read):
    text = trace(
        (" epilogue=EPILOGUE_BIAS", ""),
        ("cols=768 ld=320", "cols=768 ld=768 order=ORDER_ROW"),
        ("cols=48 ld=320", "cols=48 ld=49 order=ORDER_ROW"),
        ("cols=48 ld=768", "cols=48 ld=48 order=ORDER_ROW"),
    )
    (entry,) = read(text).entries
    assert entry.problem == Matmul(768, 48, 320, trans_a=True, trans_b=False, unaligned="b")
    assert (entry.spelled, entry.column_major) == ("m=768 n=48 k=320", False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (computing("epilogue=EPILOGUE_DGELU_BGRAD"), "EPILOGUE_DGELU_BGRAD"),
        (computing("epilogue=EPILOGUE_RELU_AUX"), "EPILOGUE_RELU_AUX"),
        (computing("aScaleMode=VEC32_UE8M0 bScaleMode=VEC32_UE8M0"), "VEC32_UE8M0"),
        (computing("aScaleMode=VEC128_32F bScaleMode=VEC128_32F"), "1x128 on A"),
        (trace(("ld=320]", "ld=320 order=ORDER_COL32]")), "COL32"),
        (trace(("R_16BF", "R_3F")), "R_3F"),
        ("GemmTunableOp_c10::complex<float>_NN,nn_8_8_8", "complex"),
        ("GemmTunableOp_double_NN,nn_8_8_8", "float64"),
        (MIOPEN.replace("-F 1", "-F 2").replace("convbfp16", "convfp8"), "FP8"),
        (MIOPEN.replace("convbfp16", "convint8"), "int8"),
        (MIOPEN.replace("convbfp16", "bnormfp16"), "only convolutions"),
        (MIOPEN.replace("-F 1", "-F 1 -m trans"), "transposed"),
        (MIOPEN.replace("-F 1", "-F 1 --spatial_dim 3"), "3-D"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_call_that_we_cannot_run_is_skipped(text, cause, reason):
    assert cause in reason(text)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("GemmTunableOp_Half_NN,nn_64_32_16", PLAIN),
        ("GemmTunableOp_Half_NT,nt_64_32_16_ld_64_32_64,Default,0.1", replace(PLAIN, trans_a=True)),
        ("GemmTunableOp_Half_NN,nn_64_1_16_ld_64_1_1", replace(PLAIN, m=1)),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_64_32_16_B_12", replace(PLAIN, batch=12)),
        ("GemmTunableOp_Half_NN,nn_64_32_16,BLAS_PARAMS: - { function: matmul, M: 1 }", PLAIN),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_BFloat16_TN,"
            "tn_64_32_16_ld_16_16_64_rw_1_bias_BFloat16",
            Matmul(32, 64, 16, a=e5m2, b=e4m3, bias=True, scale_a="row", scale_b="row"),
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_64_32_16_rw_0_bias_None",
            Matmul(32, 64, 16, a=e4m3, b=e4m3, out=f16, scale_a="tensor", scale_b="tensor"),
        ),
    ],
)
def test_a_tunableop_line_states_its_problem(line, expected, problem):
    assert problem(line) == expected


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        ("-u 2 -v 3 -l 4 -j 1 -g 8", {"stride": (2, 3), "dilation": (4, 1), "groups": 8}),
        ("--in_layout NHWC -f NHWC -O NHWC --bias 1", {"channels_last": True, "bias": True}),
        ("-! 9 -@ 9 -$ 9 -# 9 -^ 9 -% 9 -g 2 -t 1", {"groups": 2}),
        ("-z valid", {"padding": (0, 0)}),
        ("-z same -u 2 -v 2", {"stride": (2, 2), "padding": (0, 1), "extra_padding": (1, 1)}),
    ],
)
def test_a_miopen_command_states_its_convolution(flags, changes, problem):
    assert problem(f"{MIOPEN.strip()} {flags}") == replace(CONV, **changes)


def test_all_passes_give_the_forward_one_and_both_gradients(read):
    workload = read(MIOPEN.replace(" -F 1", ""))
    gradients = [kind(**CONV.fields()) for kind in (InputGradient, WeightGradient)]
    assert [entry.problem for entry in workload.entries] == [CONV, *gradients]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hipblaslt-bench -m $M", "m is '$M', which is not a whole number"),
        ("hipblaslt-bench -m -4", "m is -4, outside the range"),
        ("hipblaslt-bench -m 8 -n", "-n needs a value"),
        ("hipblaslt-bench -m 8 -m 9", "-m is given twice, as '8' and '9'"),
        ("hipblaslt-bench -m 1 024", "'024' is neither a flag nor a flag's value"),
        ("hipblaslt-bench \u2013m 8", "'\u2013m' starts with a typographic dash"),
        ("hipblaslt-bench --transA X", "transA is 'X'"),
        (PROFILE[:60], "the call has no closing brace"),
        (PROFILE.replace("K: 320,", ""), "the call has no K"),
        (CUBLASLT[:240], "the call has no whole Ddesc"),
        (trace(("rows=320 cols=48", "rows=321 cols=48")), "the sizes do not agree"),
        ("GemmTunableOp_Half_NN,nn_64_32", "the parameters 'nn_64_32' are not of the form"),
        ("GemmTunableOp_Half_NN,tn_8_8_8", "'GemmTunableOp_Half_NN' and 'tn_8_8_8' name different"),
        ("MIOpenDriver conv -n x", "--batchsize is 'x'"),
        ("MIOpenDriver conv -g 2", "groups=2 must divide"),
        ("T,N" + ",1" * 30, "the row has 32 fields and no header"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_wrong_line_gets_its_number_the_value_and_the_cause(line, message, refusal):
    assert refusal(f"{COMMAND}\n{line}\n").startswith(f"work:3: {message}")


def test_a_short_row_of_a_tuning_file_is_refused(refusal):
    assert refusal(TUNING_FILE + "T,N,1,768\n").startswith("work:4: the row has 4 fields")


def test_flags_give_a_problem_settings_and_files():
    flags = (
        "a.csv -m 64 -n32 --sizek=16 -i 50 -j 0 --rotating 64 --splitk 4 --splitk 2 --flush b.csv"
    )
    workload, files = parse_bench_flags([*flags.split(), "--yaml", "c d.yaml", "--device", "1"])
    (entry,) = workload.entries
    assert (entry.problem, entry.split_k, entry.source) == (PLAIN, (2, 4), "command line")
    assert workload.settings == TemplateOptions(
        cold_iterations=0, iterations=50, rotating_mib=64, device=1
    )
    assert files == ["a.csv", "b.csv", "c d.yaml"]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", TemplateOptions()),
        ("--iters 0 --cold_iters 0", TemplateOptions()),
        ("--requested_solution -1", TemplateOptions(algo_method="all")),
        ("--requested_solution 8", TemplateOptions(algo_method="heuristic", requested_solutions=8)),
        ("--algo_method index", TemplateOptions(algo_method="heuristic")),
    ],
)
def test_flags_that_only_set_the_timing_give_no_problem(flags, settings):
    workload, _ = parse_bench_flags(flags.split())
    assert (workload.entries, workload.settings) == ((), settings)


def test_a_wrong_flag_is_refused():
    with pytest.raises(Error, match="command line: --iters is 'many'"):
        parse_bench_flags(["-i", "many"])
