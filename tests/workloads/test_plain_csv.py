import csv
from pathlib import Path

import pytest

from warploom import workloads
from warploom.errors import Error
from warploom.ir.dtypes import e4m3, f16, f32
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import Entry

ROOT = Path(__file__).parents[2]
PRODUCT = "op,dtype,m,n,k,layout,extra\n"
CONV = "batch,size,in_channels,out_channels,filter,stride,padding,extra\n"
FP8 = {"a": e4m3, "b": e4m3}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("m,n,k\n8,16,32", Matmul(8, 16, 32, trans_a=False, trans_b=True, bias=False)),
        ("K,Batch Size,N,M,bias\n32,3,16,8,TRUE", Matmul(8, 16, 32, batch=3, bias=True)),
        ("# m,n,k\n8,16,32", Matmul(8, 16, 32)),
        ("| m | n | k |\n|---|---|---|\n| 8 | 16 | 32 |", Matmul(8, 16, 32)),
        ('m,n,k,\n"8" ,16,32,,\n,,,\n# later', Matmul(8, 16, 32)),
        (PRODUCT + "matmul,f16,8,16,32,tn", Matmul(8, 16, 32, 1, f16, f16, f16, True, False)),
        (PRODUCT + ",,8,16,32,,batch=96", Matmul(8, 16, 32, batch=96)),
        (PRODUCT + ",,8,16,32,,bias+gelu", Matmul(8, 16, 32, bias=True, activation="gelu")),
        (PRODUCT + ",,8,16,32,,Bias + Residual", Matmul(8, 16, 32, bias=True, residual=True)),
        (PRODUCT + ",,8,16,32,,swiglu", Matmul(8, 16, 32, activation="swiglu")),
        (
            PRODUCT + ",e4m3,8,16,32,,fast_accumulate",
            Matmul(8, 16, 32, fast_accumulate=True, **FP8),
        ),
        (
            PRODUCT + ",e4m3,8,16,32,,scale=block",
            Matmul(8, 16, 32, scale_a="block", scale_b="block", **FP8),
        ),
        (PRODUCT + "dot,e4m3,8,,32,,", Dot(8, 32, e4m3, e4m3, f32)),
        (PRODUCT + "dot,bf16,8,NaN,32,NaN,NaN", Dot(8, 32)),
        (CONV + "2,14,8,16,3,2,1\n", Conv2d(2, (14, 14), 8, 16, (3, 3), (2, 2), (1, 1))),
        (CONV + "2,14x9,8,16,1x3,,,groups=4", Conv2d(2, (14, 9), 8, 16, (1, 3), groups=4)),
    ],
)
def test_a_row_states_its_problem(table, expected, problem):
    assert problem(table) == expected


@pytest.mark.parametrize(
    "cell", ["4096", "4096.0", "4096,00", "4,096", "4 096", "4'096", "4.096E+03", " 04096 "]
)
def test_whole_numbers_read_as_spreadsheets_write_them(cell, problem):
    assert problem(f"m;n;k\n{cell};8;8").m == 4096


def test_duplicates_keep_their_counts_name_and_group(read):
    rows = "name,group,m,n,k,count\n,,8,8,8,2\nup,mlp,8,8,8,5\ndown,mlp,9,8,8,\nlate,x,8,8,8,1\n"
    entries = read(rows).entries
    assert [(e.name, e.group, e.count) for e in entries] == [("up", "mlp", 8), ("down", "mlp", 1)]
    assert (entries[1].spelled, entries[1].column_major) == ("m=9 n=8 k=8", False)


def test_joined_tables_each_keep_their_header(read):
    entries = read(f"m,n,k\n1,2,3\n\n\ufeffk,n,m\n1,2,3\n{CONV}1,8,8,8,1\n").entries
    assert [entry.problem for entry in entries] == [
        Matmul(1, 2, 3),
        Matmul(3, 2, 1),
        Conv2d(1, (8, 8), 8, 8, (1, 1)),
    ]


def test_whatever_is_left_out_is_said(read):
    workload = read(
        "name,m,n,k,dtype,cuont\n"
        "a,8,8,8\nb,8,8,8,float64\nc,8,8,8,int8\nd,0,8,8\n#1,9,9,9,bf16,1\nTotal,24,32,32\n"
    )
    assert [entry.name for entry in workload.entries] == ["a"]
    assert [warning.split("work:")[1] for warning in workload.warnings()] == [
        "1: the unknown column 'cuont' is ignored. Did you mean count?",
        "6: rows that start with # are comments, and are left out.",
        "7: a row that starts with Total is left out.",
        "3: skipped m=8 n=8 k=8: float64 is not supported.",
        "4: skipped m=8 n=8 k=8: int8 is not supported.",
        "5: skipped m=0 n=8 k=8: it is empty, so there is nothing to tune.",
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("m,n\n1,2", "work:1: the header has no column k"),
        ("m,n,k,M\n1,2,3,4", "work:1: the header has the column m twice"),
        ("m,n,k,a_t,b_t\n1,2,3,0,0", "work:1: the column 'a_t' leaves open"),
        ("m,n,k,trans_b\n1,2,3,0", "work:1: the column 'trans_b' leaves open"),
        ("op,groups,m,n,k,trans_b\nmatmul,,1,2,3,false", "work:2: trans_b is 'false', and a mat"),
        ("title\nm,n,k\n\n1,two,3", "work:4: n is 'two', which is not a whole number"),
        ("m,n,k\n1,2", "work:2: k is empty"),
        ("m,n,k\n1,2,-3", "work:2: k is -3, outside the range"),
        ("m,n,k\n1,2,4294967296", "work:2: k is 4294967296, outside the range"),
        ("m,n,k\n1,2,3.5", "work:2: k is '3.5', which is not a whole number"),
        ("m;n;k\n1;2;1.024", "work:2: k is '1.024', whose mark may set off decimals or thousands"),
        ("m;n;k\n1;2;4,000", "work:2: k is '4,000', whose mark"),
        ("m,n,k\n1,2,1.28E+05", "work:2: k is '1.28E+05', which may be rounded"),
        ("m,n,k\n1,2,4,096", "work:2: the row has more cells than the header's 3, from '096'"),
        ("m,n,k\n1;2;3", "work:2: the row '1;2;3' has no sizes"),
        ('m,n,k,name\n1,2,3,"a\n4,5,6,b\n', "work:2: the row is not valid CSV"),
        ('name,m,n,k\n"a,1,2,3\n"b",4,5,6\n', "work:2: the row is not valid CSV"),
        ('name,m,n,k\n"two\nlines",1,2,3\nb,x,2,3', "work:4: m is 'x'"),
        (PRODUCT + ",bf17,1,2,3", "work:2: dtype is 'bf17', which is not an element type"),
        (PRODUCT + ",,1,2,3,xx", "work:2: layout is 'xx', which is not one of: nn, nt, tn, tt"),
        (PRODUCT + ",,1,2,3,,bais", "work:2: extra holds 'bais'"),
        (PRODUCT + ",,1,2,3,,relu+gelu", "work:2: activation is given twice"),
        (PRODUCT + "dot,,1,2,3", "work:2: n is '2', and a dot row has no n"),
        (CONV + ",8,8,8,1", "work:2: batch is empty"),
        (CONV + "1,2,8,8,5", "work:2: a (5, 5) filter with dilation (1, 1) does not fit"),
    ],
)
def test_a_wrong_table_gets_the_line_the_value_and_the_cause(table, message, refusal):
    assert refusal(table).startswith(message)


def test_a_line_that_only_resembles_a_header_is_shown(refusal):
    assert "taken for the header: 'f(q,batch,heads,8)'" in refusal("x = 1\nf(q, batch, heads, 8)")


@pytest.mark.parametrize(
    "path", ["benchmarks/suite/gemm_dot.csv", "benchmarks/suite/conv.csv", "examples/workload.csv"]
)
def test_each_row_of_our_own_tables_is_a_problem(path):
    workload = workloads.read(ROOT / path)
    assert workload.warnings() == []
    assert len(workload.entries) == len((ROOT / path).read_text().splitlines()) - 1


@pytest.mark.parametrize(
    "name", ["=1+1", "@SUM(A1)", "-x", "+x", "\t=1", "'=x", "#1", "Total", 'a" ,b', "a;=b", "a\nb"]
)
def test_a_written_name_is_no_formula_and_comes_back(name, tmp_path):
    path = tmp_path / "out.csv"
    workloads.write_csv(path, [Entry(Matmul(8, 8, 8), name=name, group=name)])

    with path.open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert not any(cell.startswith((*"=+-@\t",)) for cell in cells)
    (entry,) = workloads.read(path).entries
    assert (entry.name, entry.group) == (name, name)


def test_an_empty_workload_can_be_written_and_read(tmp_path):
    workloads.write_csv(tmp_path / "out.csv", [])
    assert "the table has no rows" in workloads.read(tmp_path / "out.csv").notes[0]


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(Error, match=r"cannot write .*taken"):
        workloads.write_csv(tmp_path / "taken", [Entry(Matmul(8, 8, 8))])
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
