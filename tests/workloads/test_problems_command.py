import json

import pytest
from workload_files import COMMAND, LINEAR, MIOPEN

from warploom.cli import main
from warploom.library import from_record, to_record


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *flags):
        (tmp_path / "work").write_text(content)
        status = main(["problems", str(tmp_path / "work"), *flags])
        return status, *capsys.readouterr()

    return run


def test_json_is_one_row_major_object_a_line(run):
    status, out, _ = run(COMMAND * 2 + MIOPEN, "--json")
    product, convolution = map(json.loads, out.splitlines())
    assert status == 0
    assert out.startswith(
        '{"op": "matmul", "m": 48, "n": 768, "k": 320, "batch": 1, "a": "bf16", "b": "bf16", '
        '"out": "bf16", "trans_a": false, "trans_b": true, "bias": true, '
    )
    assert (product["count"], product["spelled"]) == (2, "TN M=768 N=48 K=320")
    assert from_record({key: product[key] for key in to_record(LINEAR)}) == LINEAR
    assert (convolution["op"], convolution["size"]) == ("conv2d", [40, 30])


def test_the_table_shows_sizes_both_ways(run):
    _, out, err = run(COMMAND * 2)
    assert out.splitlines() == [
        "count  problem (row-major)             in the file",
        "    2  matmul 48x768x320 bf16 nt bias  TN M=768 N=48 K=320",
    ]
    assert err == "1 problem in 2 calls\n"


def test_what_cannot_run_goes_to_standard_error_and_is_no_failure(run):
    status, out, err = run("m,n,k,dtype\n8,8,8,f64\n", "--json")
    assert (status, out) == (0, "")
    assert "work:2: skipped m=8 n=8 k=8: float64 is not supported." in err


def test_a_wrong_file_exits_2_with_one_line(run):
    status, out, err = run("m,n,k\n8,8,8\n8,x,8\n")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "work:3: n is 'x'" in err


def test_a_name_cannot_drive_the_terminal(run):
    _, out, _ = run('name,m,n,k\n"[red]\x1b]0;title\x07\nx",8,8,8\n')
    assert out.splitlines()[1].endswith(r"[red]\x1b]0;title\x07\nx")
