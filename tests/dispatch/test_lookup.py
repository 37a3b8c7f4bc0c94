import dataclasses
import json
import math
import os
import warnings

import pytest
import yaml
from fake_library import FakeLibrary, fake
from hypothesis import given, settings
from hypothesis import strategies as st

from warploom import dispatch
from warploom.dispatch import serving
from warploom.dispatch.tables import (
    EQUALITY_FOLDER,
    GRID_FOLDER,
    CardKind,
    TableEntry,
    render_table,
)
from warploom.errors import Error
from warploom.ir.dtypes import e4m3, e5m2, f16, f32
from warploom.library import H100, Config
from warploom.library.gpus import A100, H200
from warploom.library.problem import bucket_top
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul

PROBLEM = Matmul(48, 768, 320, a=e4m3, b=e4m3)
MODEL, TUNED, OTHER = fake(100), fake(101), fake(102)
LIBRARY = FakeLibrary([MODEL, TUNED, OTHER])


def write(folder, table_folder, *entries, gpu=H100):
    path = folder / table_folder / f"{gpu.name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(render_table(CardKind.of(gpu), entries))
    return path


def entry(config=TUNED, problem=PROBLEM, measured=True):
    return TableEntry(problem, config, 5.0, measured)


def choose(tmp_path, problem=PROBLEM, gpu=H100):
    folders = [path for path in [tmp_path / "user"] if path.exists()]
    lookup = dispatch.Lookup(folders, LIBRARY, tmp_path / "shipped")
    return dispatch.first_built(lookup, problem, gpu, lambda choice: choice)


@pytest.fixture(autouse=True)
def _forget_reports():
    yield
    dispatch.reload()


def test_the_order_is_user_shipped_grid_model(tmp_path):
    sources = [choose(tmp_path).source]
    write(tmp_path / "shipped", GRID_FOLDER, entry(problem=PROBLEM.resized(m=64, n=1024)))
    sources.append(choose(tmp_path).source)
    write(tmp_path / "shipped", EQUALITY_FOLDER, entry())
    sources.append(choose(tmp_path).source)
    write(tmp_path / "user", EQUALITY_FOLDER, entry())
    sources.append(choose(tmp_path).source)

    assert sources == ["model", "grid", "shipped", "user"]


def test_a_measured_entry_wins_over_a_predicted_one(tmp_path):
    write(tmp_path / "user", EQUALITY_FOLDER, entry(OTHER, measured=False))
    assert choose(tmp_path).predicted and "predicted" in choose(tmp_path).reason

    write(tmp_path / "shipped", EQUALITY_FOLDER, entry())
    assert (choose(tmp_path).config, choose(tmp_path).predicted) == (TUNED, False)


@pytest.mark.parametrize(
    "change",
    [
        {"m": 47},
        {"n": 776},
        {"k": 336},
        {"batch": 2},
        {"a": f16, "b": f16},
        {"b": e5m2},
        {"out": f32},
        {"trans_a": True},
        {"trans_b": False},
        {"unaligned": "a"},
        {"bias": True},
        {"activation": "relu"},
        {"residual": True},
        {"scale_a": "row"},
        {"scale_b": "tensor"},
        {"fast_accumulate": True},
        {"epilogue": "x * 2"},
    ],
    ids=str,
)
def test_any_other_problem_is_no_equality_hit(tmp_path, change):
    write(tmp_path / "user", EQUALITY_FOLDER, entry())

    assert choose(tmp_path).source == "user"
    assert choose(tmp_path, dataclasses.replace(PROBLEM, **change)).source == "model"


@pytest.mark.parametrize("gpu", [H200, A100, dataclasses.replace(H100, sms=114)])
def test_another_card_is_no_equality_hit(tmp_path, gpu):
    write(tmp_path / "user", EQUALITY_FOLDER, entry())

    assert choose(tmp_path, gpu=gpu).source == "model"


def test_the_nearest_point_of_the_same_kind_and_chip_speaks(tmp_path):
    points = entry(TUNED, PROBLEM.resized(m=64)), entry(OTHER, PROBLEM.resized(m=512))
    write(tmp_path / "shipped", GRID_FOLDER, *points)

    assert choose(tmp_path).config == choose(tmp_path, gpu=H200).config == TUNED
    assert choose(tmp_path, PROBLEM.resized(m=300)).config == OTHER
    assert choose(tmp_path, PROBLEM.resized(m=30000)).source == "model"
    assert choose(tmp_path, dataclasses.replace(PROBLEM, fast_accumulate=True)).source == "model"
    assert choose(tmp_path, gpu=A100).source == "model"


@pytest.mark.parametrize(("rows", "source"), [(16, "model"), (32, "grid")])
def test_few_rows_take_only_points_in_their_layout(tmp_path, rows, source):
    problem = PROBLEM.resized(m=rows)
    point = dataclasses.replace(problem, trans_b=not problem.trans_b)
    write(tmp_path / "shipped", GRID_FOLDER, entry(problem=point))

    assert choose(tmp_path, problem).source == source


def test_a_convolution_takes_only_points_with_its_window(tmp_path):
    conv = Conv2d(8, (28, 28), 128, 128, (3, 3))
    write(tmp_path / "shipped", GRID_FOLDER, entry(problem=conv))

    assert choose(tmp_path, dataclasses.replace(conv, batch=16)).source == "grid"
    assert choose(tmp_path, dataclasses.replace(conv, filter=(1, 1))).source == "model"


def test_a_point_is_passed_over_where_the_model_sees_its_kernel_fit_worse(tmp_path):
    narrow = fake(50, per_row=1)
    write(tmp_path / "shipped", GRID_FOLDER, entry(narrow, PROBLEM.resized(m=32)))

    assert choose(tmp_path, PROBLEM.resized(m=16)).config == narrow
    assert choose(tmp_path, PROBLEM.resized(m=64)).config == MODEL


def test_a_users_grid_point_replaces_the_shipped_one(tmp_path):
    write(tmp_path / "shipped", GRID_FOLDER, entry(TUNED, PROBLEM.resized(m=64)))
    write(tmp_path / "user", GRID_FOLDER, entry(OTHER, PROBLEM.resized(m=64)))

    assert choose(tmp_path).config == OTHER


def test_buckets_cover_every_m_and_add_little():
    tops = [bucket_top(m) for m in range(1, 40000)]

    assert tops == sorted(tops) and all(bucket_top(top) == top for top in set(tops))
    assert all(m <= top <= min(2 * m, 1.125 * m + 8) for m, top in enumerate(tops, 1))
    assert len(set(tops)) < 130


def test_rounding_does_not_hide_that_the_rows_of_a_transposed_a_are_ragged():
    rows = {m: Matmul(m, 64, 64, trans_a=True).bucket().m for m in range(1, 5000)}

    assert all(m <= rounded <= bucket_top(m) for m, rounded in rows.items())
    assert all(math.gcd(m, 64) == math.gcd(rounded, 64) for m, rounded in rows.items())
    assert len(set(rows.values())) < 500 and Matmul(792, 64, 64).bucket().m == 832


def test_an_entry_that_no_longer_builds_is_reported_once_and_skipped(tmp_path):
    write(tmp_path / "user", EQUALITY_FOLDER, entry(Config.of("retired", tile=7)))

    with pytest.warns(RuntimeWarning, match=r"retired\(tile=7\).*warploom tune"):
        assert choose(tmp_path).config == MODEL
    with warnings.catch_warnings(action="error"):
        assert choose(tmp_path).config == MODEL


def test_serving_follows_the_variable_and_falls_back_when_a_build_fails(tmp_path, monkeypatch):
    write(tmp_path / "first", EQUALITY_FOLDER, entry(TUNED))
    write(tmp_path / "second", EQUALITY_FOLDER, entry(OTHER))
    monkeypatch.setattr(serving, "families", LIBRARY)
    monkeypatch.setenv("WARPLOOM_TUNING", f"{tmp_path}/first{os.pathsep}{tmp_path}/second")

    def build(config, broken):
        if config in broken:
            raise Error(f"{config} spills.")
        return config

    assert dispatch.choose(PROBLEM, H100).config == TUNED
    with pytest.warns(RuntimeWarning, match="spills"):
        assert dispatch.serve(PROBLEM, H100, lambda config: build(config, [TUNED])) == OTHER
    with pytest.raises(Error, match="guess=101"):
        dispatch.serve(PROBLEM, H100, lambda config: build(config, LIBRARY.configs))


def test_the_models_own_guesses_are_reported_only_if_many_fail(tmp_path, monkeypatch):
    def build(choice):
        if choice.config == MODEL:
            raise Error("it spills.")
        return choice.config

    lookup = dispatch.Lookup([], LIBRARY, tmp_path)
    with warnings.catch_warnings(action="error"):
        assert dispatch.first_built(lookup, PROBLEM, H100, build) != MODEL
    monkeypatch.setattr(serving, "QUIET_FAILURES", 0)
    with pytest.warns(RuntimeWarning, match="the cost model's choice.*it spills"):
        dispatch.first_built(lookup, PROBLEM, H100, build)


def test_a_table_saved_again_as_block_yaml_reads_the_same(tmp_path):
    path = write(tmp_path / "user", EQUALITY_FOLDER, entry())
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text())))

    assert choose(tmp_path).config == TUNED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format: !!python/object/apply:os.mkdir [ran]", "damaged"),
        ("a: &a [1]\nb: *a", "no aliases"),
        ("[" * 100000, "damaged"),
        ('{"format": 2}', "Upgrade"),
        ("- {MinimumRequiredVersion: 4.33.0}", "no format version"),
        ('{"format": 1, "entries": []}', "'card' is missing"),
    ],
    ids=["code", "alias", "nesting", "later", "foreign", "incomplete"],
)
def test_a_bad_table_is_refused_and_runs_no_code(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "user", EQUALITY_FOLDER).write_text(text)

    with pytest.raises(Error, match=message):
        choose(tmp_path)
    assert not (tmp_path / "ran").exists()


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.data(),
    st.sampled_from([None, True, -1, 10**400, 1.5, float("nan"), "", "x", [], [[]], {}, {"a": 1}]),
)
def test_any_value_anywhere_in_a_table_gives_a_choice_or_a_refusal(tmp_path_factory, data, value):
    folder = tmp_path_factory.getbasetemp() / "mutated"
    conv = Conv2d(8, (28, 28), 128, 128, (3, 3))
    gone = Config.of("gone", tile=1)
    path = write(
        folder / "user", GRID_FOLDER, entry(gone, PROBLEM.resized(m=64)), entry(gone, conv)
    )
    document = json.loads(path.read_text())
    node, key = data.draw(st.sampled_from(list(_places(document))))
    node[key] = value
    path.write_text(json.dumps(document))

    try:
        assert choose(folder).config == MODEL
    except Error as error:
        assert str(path) in str(error)


def test_a_problem_that_no_kernel_serves_is_refused_with_the_cause():
    with pytest.raises(Error, match=r"no kernel serves .* past the limit"):
        dispatch.choose(Matmul(2_000_000_000, 2_000_000_000, 64), H100)
