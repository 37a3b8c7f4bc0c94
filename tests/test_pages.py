"""The README and the manual: their code runs as printed, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
from workload_files import LINEAR

from warploom import cli, isa, workloads
from warploom.workloads import log

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def code_of(page):
    blocks = FENCED.findall((ROOT / page).read_text())
    return "\n\n".join(code for language, code in blocks if language == "python")


def prose_of(path):
    return FENCED.sub("", path.read_text())


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page's Python as one script, in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(page, script="page.py", **given):
        (tmp_path / script).write_text(code_of(page))
        return runpy.run_path(str(tmp_path / script), given)

    return run


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield torch
    torch.compiler.reset()


@pytest.mark.parametrize(
    "page", ["operators", "attention", "experts", "tutorial", "kernels", "hopper-schedules"]
)
def test_the_pages_code_runs(page, run):
    assert "assert" in code_of(f"docs/{page}.md")
    run(f"docs/{page}.md")


def test_the_pytorch_pages_code_runs(run, torch):
    assert run("docs/pytorch.md")["recording"].counts


def test_the_four_bit_pages_code_runs(run, torch):
    assert run("docs/four-bit.md")["report"].taken


def test_the_transformers_pages_code_runs(run, torch):
    pytest.importorskip("transformers")
    assert run("docs/transformers.md")["recording"].counts


def test_the_tuning_pages_schedule_is_tuned(run):
    assert run("docs/tuning.md")["best"].parameters["threads"] in (64, 256, 1024)


def test_the_simulators_page_shows_the_report_that_its_code_prints(run, capsys):
    run("docs/simulator.md", "mirror.py")
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs/simulator.md").read_text()


def test_the_readme_compiles_records_and_tunes_a_model(run, torch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU()).to(torch.bfloat16)
    batch = torch.randn(8, 64, dtype=torch.bfloat16)

    fast = run("README.md", model=model.requires_grad_(False), batch=batch)["fast"]
    command = re.search(r"^warploom (tune .*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    cli.main([*command[1].split(), "--gpu", "H100", "-j", "1"])

    torch.testing.assert_close(fast(batch), model(batch), rtol=0.03, atol=0.03)
    (tuned,) = workloads.read(Path("tuned/1_LogicYaml").glob("*.yaml")).entries
    assert (tuned.problem.m, tuned.problem.n, tuned.problem.activation) == (8, 32, "relu")


def test_the_architecture_pages_reader_reads_its_format(run, monkeypatch):
    reader, others = run("docs/architecture.md"), log._formats
    added = log._Format("linear:", reader["find"], reader["parse"])
    monkeypatch.setattr(log, "_formats", lambda: [added, *others()])
    Path("app.log").write_text("starting\n" + "12:00:01 linear: 48 768 320\n" * 2)

    (entry,) = workloads.read("app.log").entries

    assert (entry.problem, entry.count, entry.source) == (LINEAR, 2, "app.log:2")


def test_the_tutorial_ends_on_the_example_in_at_most_100_lines():
    example = (ROOT / "examples/hopper_gemm.py").read_text()
    kernel = example[example.index("BM, BN") : example.index("if __name__")]
    assert kernel.strip() in code_of("docs/tutorial.md")
    assert len(example.splitlines()) <= 100
    assert set(re.findall(r"\bisa\.(\w+)", kernel)) <= set(isa.__all__)


def test_the_tutorial_shows_attention_in_at_most_70_lines_of_tiles():
    example = (ROOT / "examples/attention.py").read_text()
    kernel = example[example.index("@wl.kernel") : example.index("def reference")].strip()
    assert kernel in code_of("docs/tutorial.md")
    assert len(kernel.splitlines()) <= 70
    assert not re.search("elements|shuffle", kernel)


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs/kernels.md").read_text()))
    assert set(isa.__all__) - words == set()


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files_and_headings(page):
    broken = []
    prose = re.sub(r"`[^`]*`", "code", prose_of(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
