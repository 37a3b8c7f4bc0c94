import re

import fake_driver
import pytest

from warploom import cli, dispatch
from warploom.runtime import toolchain


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.delenv("WARPLOOM_TUNING", raising=False)

    def run():
        dispatch.reload()
        status = cli.main(["doctor"])
        return status, re.sub(" +", " ", capsys.readouterr().out)

    yield run
    dispatch.reload()


def test_a_machine_without_a_gpu_is_healthy_and_told_what_still_works(doctor):
    with fake_driver.missing():
        status, text = doctor()

    assert status == 0, text
    assert "ok compiler NVRTC 13." in text
    assert re.search("absent GPU no NVIDIA driver .* need no GPU", text)


def test_each_card_is_listed_with_what_it_cannot_run(doctor):
    ampere = fake_driver.H100 | {"name": "A100", "COMPUTE_CAPABILITY_MAJOR": 8}
    with fake_driver.installed([fake_driver.H100, ampere]):
        _, text = doctor()

    assert "cuda:0 (NVIDIA H100 80GB HBM3, sm_90): 132 SMs, 50 MiB of L2\n" in text
    assert re.search(r"cuda:1 \(A100, sm_80\).*Not a Hopper card", text)


def test_broken_parts_come_with_their_remedies(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "find_nvdisasm", lambda: None)
    monkeypatch.setattr(toolchain, "include_folders", list)
    monkeypatch.setenv("WARPLOOM_TUNING", str(tmp_path / "gone"))
    with fake_driver.missing():
        status, text = doctor()

    assert status == 1
    assert re.search("broken disassembler .* pip install nvidia-cuda-nvdisasm", text)
    assert re.search("broken CUDA headers .* pip install nvidia-cuda-runtime", text)
    assert re.search("broken tuning .*gone", text)


def test_a_pytorch_for_cuda_12_is_named_as_a_conflict(doctor, monkeypatch, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "version.py").write_text("cuda = '12.8'\n")
    monkeypatch.setattr("torch.__spec__.origin", str(tmp_path / "__init__.py"))
    with fake_driver.missing():
        status, text = doctor()

    assert status == 1
    assert re.search("broken PyTorch .* built for CUDA 12.8.* built for CUDA 13", text)
