import dataclasses
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from fake_library import fake

from warploom.dispatch.tables import CardKind
from warploom.ir.dtypes import e4m3
from warploom.library import H100
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.folder import Folder
from warploom.tuning.report import render_report
from warploom.tuning.results import Limits, Result, Score, Trial
from warploom.tuning.summary import titles

HOSTILE = '</th><script>document.title="owned"</script><img src=x> ../../{{ 7*7 }}'
SPLIT = fake(9, split_k=4)
MEASURED = Result(
    Matmul(48, 768, 8192),
    CardKind.of(H100),
    measured=True,
    limits=Limits(700.0, 3.0, "healthy"),
    count=10,
    spelled="TN M=768 N=48 K=8192",
    name=HOSTILE,
    winner=SPLIT,
    score=Score(8.0, 0.01),
    untuned=fake(10),
    untuned_score=Score(12.0),
    vendor="cublaslt",
    vendor_score=Score(7.2),
    trials=(Trial(SPLIT, 9, 8), Trial(fake(10), 10, 12), Trial(fake(11), 11, fault=HOSTILE)),
    notes=(HOSTILE,),
)
RESULTS = [
    MEASURED,
    dataclasses.replace(MEASURED, problem=Dot(64, 256, e4m3, e4m3), spelled=HOSTILE, count=1),
    Result(Conv2d(1, (7, 7), 8, 8, (3, 3)), MEASURED.card, True, MEASURED.limits),
    dataclasses.replace(
        MEASURED, card=CardKind(HOSTILE, (9, 0), 132), measured=False, vendor_score=None
    ),
]


def test_titles_name_their_operators_only_if_there_are_several():
    dot = dataclasses.replace(MEASURED, problem=Dot(64, 256), spelled="rows=64 k=256")
    assert titles([MEASURED]) == ["TN M=768 N=48 K=8192"]
    assert titles([MEASURED, dot]) == ["matmul TN M=768 N=48 K=8192", "dot rows=64 k=256"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_gives_gains_totals_splits_and_failures():
    measured, predicted = (Page(part) for part in render_report(RESULTS).split("<section>")[1:])

    for expected in ("TN M=768 N=48 K=8192", "1.50\xd7", "0.90\xd7", "4 splits", "no winner"):
        assert expected in measured.text
    assert "cublaslt 7.20 us" in measured.text
    assert "132.0 uswhole workload before" in measured.text
    assert "88.00 usafter tuning" in measured.text
    assert measured.tags.count("circle") == 2
    assert "Nothing here was timed" in predicted.text and "measured" not in predicted.text


def test_the_page_is_self_contained_and_users_text_stays_text():
    page = Page(render_report(RESULTS))

    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.text.count(HOSTILE) > 6


def test_an_empty_run_has_a_page():
    assert "No problem has been tuned" in render_report([])


def test_results_come_back_from_their_files_whose_names_hold_no_users_text(tmp_path):
    folder = Folder(tmp_path / "out")
    folder.create()
    for result in RESULTS:
        folder.save(result)
    folder.merge("1_LogicYaml", RESULTS[-1].card, [RESULTS[-1].entry])

    assert Folder(folder.path).results == {(r.card, r.problem): r for r in RESULTS}
    files = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*ml")]
    files += [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.json")]
    assert len(files) == 5
    assert all(re.fullmatch(r"out/\w+/\w+\.(json|yaml)", name) for name in files)


# Runs in a page that frames the report, since the report itself allows no script.
PROBE = """<iframe src="report.html" style="width: %dpx; height: 900px" onload="
  const page = this.contentDocument, plot = page.querySelector('svg').getBoundingClientRect();
  const shown = () => [...page.querySelectorAll('.candidates')].filter(row => row.offsetHeight);
  const closed = shown().length;
  page.querySelector('details').open = true;
  const inside = circle => {
    const box = circle.getBoundingClientRect(), x = box.x + box.width / 2;
    return box.width > 4 && plot.left < x && x < plot.right && plot.top < box.bottom;
  };
  document.body.textContent = JSON.stringify({
    title: page.title,
    sideways: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    candidates: [closed, shown().length],
    cut: [...page.querySelectorAll('.scroll')].some(box => box.scrollWidth > box.clientWidth),
    circles: [...page.querySelector('svg').querySelectorAll('circle')].filter(inside).length,
    styled: getComputedStyle(page.querySelector('.figures')).display,
  })"></iframe>"""


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_lays_out_in_a_browser(tmp_path, width):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs Chromium")
    many = tuple(Trial(fake(9, split_k=count), 9, 8) for count in range(2, 40))
    wide = dataclasses.replace(MEASURED, trials=many)
    (tmp_path / "report.html").write_text(render_report([wide, *RESULTS[1:]]))
    (tmp_path / "probe.html").write_text(PROBE % width)
    options = (
        "--headless --disable-gpu --allow-file-access-from-files --no-first-run --disable-quic "
        "--disable-background-networking --disable-component-update --disable-sync --dump-dom"
    ) + " --no-sandbox" * (os.geteuid() == 0)  # Chromium does not start as root without it
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    profile = f"--user-data-dir={tmp_path}/profile"

    shown = subprocess.run(
        [browser, *options.split(), offline, profile, (tmp_path / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )

    assert json.loads(Page(shown.stdout).text) == {
        "title": "Warploom tuning report",
        "sideways": False,
        "candidates": [0, 1],
        "cut": width < 1280,
        "circles": 2,
        "styled": "flex",
    }
