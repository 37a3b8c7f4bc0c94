"""One small file of each format. All but `MIOPEN` state `LINEAR`, once."""

from warploom.operators.matmul.problem import Matmul

# Column-major, this is TN with M=768, N=48 and K=320.
LINEAR = Matmul(m=48, n=768, k=320, bias=True)

CSV = "name,m,n,k,extra\nqkv,48,768,320,bias\n"

TEMPLATE = """\
Bench:
  ProblemType:
    ComputeInputDataType: b
    DataTypeC: b
    DataTypeD: b
    TransposeA: 1
    TransposeB: 0
    UseBias: true
  ProblemSizes:
  - [768, 48, 1, 320]
CreateLogic: {}
"""

LOGIC = """\
- {MinimumRequiredVersion: 4.33.0}
- example
- gfx942
- [Device 0049]
- {DataType: 7, DestDataType: 7, TransposeA: true, TransposeB: false, UseBias: 1}
- [{SolutionIndex: 0, GlobalSplitU: 2}]
- [2, 3, 0, 1]
- - [[768, 48, 1, 320], [0, 100.0]]
- null
- null
- DeviceEfficiency
- Equality
"""

COMMAND = (
    "hipblaslt-bench --api_method c -m 768 -n 48 -k 320 --lda 320 --ldb 320 --ldc 768 --ldd 768  "
    "--stride_a 0 --alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 "
    "--scaleA 0 --bias_vector --bias_source d --a_type bf16_r --b_type bf16_r --c_type bf16_r "
    "--d_type bf16_r --bias_type f32_r   --compute_type f32_r --solution_index 7 --iters 0 \n"
)

PROFILE = (
    "- { function: matmul, M: 768, N: 48, K: 320, lda: 320, beta: 0.000000, transA: T, transB: N, "
    "bias_vector: true, a_type: bf16_r, b_type: bf16_r, c_type: bf16_r, d_type: bf16_r, "
    "compute_type: c_f32_r, activation_type: none, call_count: 1 }\n"
)

TUNING_HEADER = "    transA,transB,batch_count,m,n,k,a_type,b_type,d_type,bias_vector,us,CUs\n"
TUNING_ROW = "    T,N,1,768,48,320,bf16_r,bf16_r,bf16_r,1,9.5,304\n"
TUNING_FILE = f"Git Version: abc123\n{TUNING_HEADER}{TUNING_ROW}"

TUNABLEOP = (
    "Validator,PT_VERSION,2.9.0\n"
    "GemmAndBiasTunableOp_BFloat16_TN,tn_768_48_320_ld_320_320_768,Gemm_Rocblas_-3,inf\n"
)

CUBLASLT = (
    "[2025-03-04 05:06:07][cublasLt][9][Trace][cublasLtMatmul] "
    "A=0X100 Adesc=[type=R_16BF rows=320 cols=768 ld=320] "
    "B=0X200 Bdesc=[type=R_16BF rows=320 cols=48 ld=320] "
    "C=0X300 Cdesc=[type=R_16BF rows=768 cols=48 ld=768] "
    "D=0X300 Ddesc=[type=R_16BF rows=768 cols=48 ld=768] "
    "computeDesc=[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T epilogue=EPILOGUE_BIAS] "
    "algo=[algoId=1] workSpace=0X0 beta=0 stream=0X0\n"
)
HIPBLASLT_TRACE = (
    CUBLASLT.replace("[cublasLt]", "[HIPBLASLT]")
    .replace("cublasLtMatmul", "rocblaslt_matmul")
    .replace("transa=OP_T", "transA=OP_T transB=OP_N")
    .replace("algo=[algoId=1]", "alpha=1")
)

MIOPEN = "./bin/MIOpenDriver convbfp16 -n 6 -c 24 -H 40 -W 30 -k 48 -y 3 -x 5 -p 1 -q 2 -F 1\n"

DOCUMENTS = {"csv": CSV, "template": TEMPLATE, "logic": LOGIC}
LOGS = {
    "command": COMMAND,
    "profile": PROFILE,
    "tuning": TUNING_FILE,
    "tunableop": TUNABLEOP,
    "cublaslt": CUBLASLT,
    "trace": HIPBLASLT_TRACE,
    "miopen": MIOPEN,
}
FILES = DOCUMENTS | LOGS
