import os
import subprocess
import sys

import pytest

from warploom import cli

SOURCE = """\
import warploom as wl
from sizes_beside import COUNT

print("loading")


@wl.kernel
def double(x: wl.tensor(wl.f32, COUNT)):
    for i in wl.loops(i=COUNT):
        x[i] *= 2


@wl.kernel
def untyped(x):
    pass


@wl.kernel
def faulty(x: wl.tensor(wl.f32, 4)):
    x[0] = missing


proc = double.trace()
number = 3
if __name__ == "__main__":
    raise SystemExit("run as a script")
"""


@pytest.fixture
def file(tmp_path):
    folder = tmp_path / 'a "b": c'
    folder.mkdir()
    (folder / "sizes_beside.py").write_text("COUNT = 64\n")
    (folder / "my kernels.py").write_text(SOURCE)
    return folder / "my kernels.py"


@pytest.mark.parametrize(
    ("stage", "wanted"),
    [
        ("ir", "for i in wl.loops(i=64):"),
        ("lowered", "isa.launch("),
        ("cuda", "__global__"),
        ("ptx", ".target sm_80"),
        ("sass", "EXIT"),
    ],
)
def test_each_stage_is_all_that_reaches_standard_output(file, capsys, stage, wanted):
    assert cli.main(["compile", f"{file}:double", "--target", "sm_80", "--emit", stage]) == 0
    out, err = capsys.readouterr()
    assert wanted in out
    assert ("loading" in out, "loading" in err) == (False, True)


def test_a_proc_and_a_schedule_can_be_named(file, capsys):
    file.write_text(SOURCE + 'split = wl.Schedule(proc).split("i", 8, into=("io", "ii"))\n')
    for name, wanted in ("proc", "i=64"), ("split", "io=8, ii=8"):
        assert cli.main(["compile", f"{file}:{name}", "--emit", "ir"]) == 0
        assert wanted in capsys.readouterr().out


def test_a_cubin_goes_to_a_file_or_a_pipe(file, capsysbinary):
    command, output = ["compile", f"{file}:proc", "--emit", "cubin"], file.with_name("out.cubin")
    assert cli.main(command) == cli.main([*command, "-o", str(output)]) == 0
    assert capsysbinary.readouterr().out == output.read_bytes()
    assert output.read_bytes().startswith(b"\x7fELF")


def test_line_information_points_at_the_python_source(file, capsys):
    cli.main(["compile", f"{file}:double", "--emit", "ptx"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    (number,) = (words[1] for words in lines if words[:1] == [".file"] and "py" in words[-1])
    assert [".loc", number, "10"] in [words[:3] for words in lines]


def test_the_output_is_the_same_in_every_process(request):
    example = request.config.rootpath / "examples" / "hopper_gemm.py"
    command = [sys.executable, "-m", "warploom", "compile", f"{example}:gemm"]
    first, second = (
        subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize(
    ("suffix", "options", "causes"),
    [
        ("", [], ["py:NAME", "double, untyped, faulty, proc"]),
        (":absent", [], ["defines no `absent`"]),
        (":number", [], ["`number` is of type int"]),
        (":untyped", [], ["cannot be traced without `x`"]),
        (":faulty", [], ["NameError", "my kernels.py:20   x[0] = missing"]),
        (".gone:double", [], ["No such file"]),
        (":double", ["--target", "sm_70", "--emit", "ir"], ["'sm_70' is not supported"]),
        (":double", ["--emit", "llvm"], ["llvm"]),
    ],
)
def test_refusals_exit_2_and_name_the_cause(file, capsys, suffix, options, causes):
    assert cli.main(["compile", f"{file}{suffix}", *options]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "Traceback" not in err
    assert all(cause in err for cause in causes), err


@pytest.mark.parametrize(
    ("text", "cause"), [(b"def f(:\n", "SyntaxError"), (b"\x7fELF\0", "null"), (b"exit(0)", "Exit")]
)
def test_a_file_that_does_not_run_is_refused(file, capsys, text, cause):
    file.write_bytes(text)
    assert cli.main(["compile", f"{file}:f"]) == 2
    assert cause in capsys.readouterr().err


def test_a_cuda_file_is_sent_to_explain(tmp_path, capsys):
    (tmp_path / "k.cu").write_text("__global__ void f() {}")
    assert cli.main(["compile", f"{tmp_path}/k.cu:f"]) == 2
    assert "`warploom explain` reads .cu files" in capsys.readouterr().err
