"""The search, on scripted candidates."""

import contextlib
import dataclasses
import itertools

import pytest
from fake_library import VENDOR_US, FakeLibrary, fake, without_children

from warploom.errors import Error
from warploom.library import Config, families
from warploom.library.gpus import H200
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import picking, runner
from warploom.tuning.budget import LEAST_CANDIDATES, prioritise
from warploom.tuning.gpu_process import GpuProcess, Setup
from warploom.tuning.local import LocalExecutor
from warploom.tuning.results import Method, Task, split_of
from warploom.tuning.selection import Selection

PROBLEM = Matmul(40, 72, 264)


@pytest.fixture(autouse=True)
def _children_only_on_request(request, monkeypatch):
    if "children" not in request.fixturenames:
        without_children(monkeypatch)


@pytest.fixture
def children():
    """Asks for real child processes."""


def search(library, *tasks, budget_s=None, **options):
    with contextlib.closing(LocalExecutor(library, jobs=1, **options)) as executor:
        return list(executor.run(tasks or [Task(PROBLEM)], budget_s))


def faults(result):
    return {trial.config: trial.fault for trial in result.failures}


def test_the_fastest_wins_and_every_candidate_keeps_its_time():
    (result,) = search(FakeLibrary([fake(100, 120), fake(110, 100), fake(130, 140)]))

    assert (result.winner, result.untuned) == (fake(110, 100), fake(100, 120))
    assert result.measured
    assert result.gain_over(result.untuned_score) == pytest.approx(1.2)
    assert (result.vendor, result.vendor_score.time_us) == ("cublaslt", pytest.approx(VENDOR_US))
    assert [(t.estimate_us, round(t.time_us)) for t in result.trials] == [
        (110, 100),
        (100, 120),
        (130, 140),
    ]


@pytest.mark.parametrize(
    ("untuned", "rival", "wins"),
    [
        (fake(100, 100, gap_us=30), fake(110, 101), True),
        (fake(100, 100), fake(110, 97, gap_us=30), False),
        (fake(100, 100, gap_us=60), fake(110, 110), False),
    ],
    ids=["level chained, faster apart", "faster only chained", "faster only apart"],
)
def test_the_winner_is_good_both_chained_and_apart(untuned, rival, wins):
    (result,) = search(FakeLibrary([untuned, rival]))

    assert result.winner == (rival if wins else untuned)
    assert result.score.time_us == pytest.approx(result.winner.as_dict()["us"])


def test_a_finalist_that_slows_only_in_a_long_chain_loses():
    untuned, steady = fake(100, 120), fake(110, 102)

    (result,) = search(FakeLibrary([untuned, fake(105, 100, crowding_us=10), steady]))

    assert result.winner == steady


@pytest.mark.parametrize(("hinted_us", "wins"), [(80, True), (130, False)])
def test_the_leader_is_raced_with_a_cache_policy(hinted_us, wins):
    leader, hinted = fake(110, 100), fake(110, hinted_us, policy_b="evict_first")

    class Library(FakeLibrary):
        def variants(self, problem, config, gpu):
            return [hinted] if config == leader else []

    (result,) = search(Library([fake(100, 120), leader]))

    assert result.winner == (hinted if wins else leader)
    assert hinted in [trial.config for trial in result.trials if trial.time_us]


def test_policies_are_offered_only_where_the_operands_crowd_l2():
    library, large = FakeLibrary(), Matmul(16, 8192, 8192)
    plain = Config.of("wgmma", tile_m=64, tile_n=16, stages=4, swap=True)

    def policies(problem):
        variants = library.variants(problem, plain, H200)
        return [variant for variant in variants if "evict_first" in variant.as_dict().values()]

    assert len({kernel_keys(large, config) for config in (plain, *policies(large))}) == 3
    assert plain in library.variants(large, policies(large)[0], H200)
    assert policies(Matmul(16, 256, 256)) == []


def kernel_keys(problem, config):
    plan = families.plan(problem, config, problem.operands(), H200)
    return tuple(step.recipe.key for step in plan.steps)


def test_crashing_candidates_fail_alone_and_the_rest_get_a_clean_context(tmp_path, children):
    trap, hang = fake(2, does="trap"), fake(4, does="hang")
    segfault, spill = fake(5, does="segfault"), fake(6, does="spill")
    configs = [fake(1, 120), trap, fake(3, 110), hang, segfault, spill, fake(7, 100)]
    library = FakeLibrary(configs, log=tmp_path / "log")

    (result,) = search(library, Task(PROBLEM, method=Method(exhaustive=True, time_limit_s=2)))

    assert result.winner == fake(7, 100)
    assert sorted(round(t.time_us) for t in result.trials if t.time_us) == [100, 110, 120]
    assert "illegal instruction" in faults(result)[trap]
    assert "did not end within" in faults(result)[hang]
    assert "Segmentation fault" in faults(result)[segfault]
    assert faults(result)[spill] == "did not compile: it spills 64 bytes."
    assert len(set(library.noted("attach"))) == 4


def test_kernels_that_keep_crashing_are_not_run_again(tmp_path, children):
    trap = fake(2, does="trap")
    library = FakeLibrary([fake(1, 100), trap], log=tmp_path / "log")

    results = search(library, *(Task(PROBLEM.resized(m=m)) for m in range(1, 5)))

    assert [faults(result)[trap].startswith("not run") for result in results] == [0, 0, 1, 1]
    assert len(library.noted("attach")) == 3


def test_cheating_candidates_are_rejected_though_they_are_fastest():
    half, later = fake(1, 10, does="cheat"), fake(2, 20, does="cheat when replayed")

    (result,) = search(FakeLibrary([half, later, fake(3, 100)]))

    assert result.winner == fake(3, 100)
    assert all("16 of 32 elements are wrong" in faults(result)[cheat] for cheat in (half, later))
    assert result.untuned_score is None


@pytest.mark.parametrize("drift", [0.004, -0.004, 0.02, -0.02])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("heats", [1, 2])
def test_a_drifting_clock_does_not_change_the_winner(drift, order, heats):
    # The smaller drift comes to 20% over the contest.
    pair = [fake(1, 100), fake(2, 110)][::order]
    setup = Setup(PROBLEM, H200, Method(), 100)
    selection = Selection(GpuProcess(FakeLibrary(drift=drift), 0), setup)

    for screen in [pair] if heats == 1 else [pair[:1], pair[1:]]:
        selection.screen(screen)

    assert selection.finish(pair, fake(2, 110)).winner == fake(1, 100)
    assert selection.times[fake(2, 110)] / selection.times[fake(1, 100)] == pytest.approx(
        1.1, abs=0.03
    )


def test_the_baseline_is_what_serving_falls_back_on_when_its_first_choice_spills():
    (result,) = search(FakeLibrary([fake(1, does="spill"), fake(2, 120), fake(3, 100)]))

    assert (result.winner, result.untuned) == (fake(3, 100), fake(2, 120))
    assert result.gain_over(result.untuned_score) == pytest.approx(1.2)


def test_a_clear_loser_gets_one_lap_and_keeps_its_time(tmp_path):
    library = FakeLibrary([fake(1, 100), fake(2, 110), fake(3, 200)], log=tmp_path / "log")

    (result,) = search(library)

    assert library.noted("lap").count("200") == 1 < library.noted("lap").count("110")
    assert [round(trial.time_us) for trial in result.trials] == [100, 110, 200]


def test_one_child_and_one_compile_serve_many_problems(tmp_path, children):
    library = FakeLibrary(log=tmp_path / "log")
    tasks = [Task(PROBLEM.resized(m=m), method=Method(vendor=False)) for m in range(1, 31)]

    results = search(library, *tasks, device=3)

    assert sorted(result.problem.m for result in results) == list(range(1, 31))
    assert all(result.winner == fake(110, 100) and result.vendor is None for result in results)
    assert [line.split()[0] for line in library.noted("attach")] == ["3"]
    assert len(library.noted("compile")) == 2


def test_each_split_that_is_asked_for_is_tried_exactly():
    library = FakeLibrary([fake(100), *(fake(100 + 9 * n, split_k=n) for n in (2, 4, 8))])
    tasks = [
        Task(PROBLEM, splits=(4, 8, 7)),
        Task(PROBLEM, splits=(0, 4)),
        Task(PROBLEM, splits=(7,)),
    ]

    exact, free, impossible = sorted(
        search(library, *tasks), key=lambda r: (-split_of(r.winner), r.notes)
    )

    assert split_of(exact.winner) == 4  # though no split at all is faster
    assert sorted(split_of(trial.config) for trial in exact.trials) == [1, 4, 8]
    assert exact.notes == impossible.notes == ("no kernel can run it with SplitK 7",)
    assert free.winner == impossible.winner == fake(100)


def test_the_method_decides_how_many_candidates_are_timed():
    library = FakeLibrary([fake(100 + n) for n in range(40)])
    methods = {1: Method(requested=3), 2: Method(exhaustive=True), 3: Method()}
    tasks = [Task(PROBLEM.resized(m=m), method=method) for m, method in methods.items()]

    results = search(library, *tasks, Task(PROBLEM, most_candidates=5))

    assert {r.problem.m: len(r.trials) for r in results} == {1: 3, 2: 40, 3: 18, 40: 5}


def test_a_problem_that_does_not_fit_the_card_costs_that_problem_alone(children):
    huge, small = search(FakeLibrary(), Task(PROBLEM.resized(m=1 << 21)), Task(PROBLEM))

    assert huge.winner is None and "out of memory" in huge.notes[0]
    assert small.winner == fake(110, 100)


def test_a_gpu_without_a_cuda_pytorch_is_one_clear_refusal(monkeypatch):
    monkeypatch.setitem(runner.sys.modules, "torch", None)
    with pytest.raises(Error, match=r"warploom\[torch\].*--gpu"):
        runner.attach(0)


def test_a_budget_goes_where_count_times_time_is_greatest():
    library = FakeLibrary([fake(100 + n) for n in range(40)])
    tasks = [Task(PROBLEM.resized(m=count), count) for count in (1, 1000, 200)]
    workers = LocalExecutor(library, jobs=1).workers

    shared = prioritise(tasks, library, workers, budget_s=20)
    ample = prioritise(tasks, library, workers, budget_s=2000)

    assert [task.count for task in shared] == [1000, 200, 1]
    assert [task.most_candidates for task in shared] == [16, 3, LEAST_CANDIDATES]
    assert all(task.most_candidates >= 24 for task in ample)


def test_no_problem_begins_after_the_budget_is_spent():
    results = search(FakeLibrary(), *(Task(PROBLEM.resized(m=m)) for m in (1, 2, 3)), budget_s=0)

    assert [(result.problem.m, result.winner) for result in results] == [(1, fake(110, 100))]


def test_prediction_passes_over_candidates_that_fail_to_compile_or_to_simulate(tmp_path):
    bad = [fake(1, does="spill"), fake(2, does="miscompute"), fake(3, does="spill")]
    library = FakeLibrary([*bad, *(fake(n, 1) for n in range(4, 20))], None, log=tmp_path / "log")

    (result,) = search(library, Task(Matmul(4096, 4097, 8192)))

    assert (result.winner, result.measured, result.score.time_us) == (fake(4, 1), False, 4)
    assert list(faults(result)) == bad
    assert not any(trial.time_us for trial in result.trials)
    assert set(library.noted("simulate")) == {"144x145x384"}
    assert len(library.noted("compile")) == 6 and not library.noted("attach")


def test_naming_a_card_predicts_for_it_even_beside_a_gpu():
    (result,) = search(FakeLibrary(), gpu=H200)

    assert (result.card.name, result.measured) == (H200.name, False)


@pytest.mark.parametrize(
    "problem",
    [
        Matmul(4095, 50257, 768, batch=96, bias=True),
        Matmul(4096, 28672, 4096, activation="swiglu"),
        Dot(8, 4194304),
        Conv2d(128, (224, 224), 3, 64, (7, 7), (2, 2), (3, 3)),
        Conv2d(128, (56, 56), 1024, 1024, (3, 3), dilation=(4, 4), groups=32),
    ],
)
def test_a_reduced_problem_is_small_and_of_the_same_kind(problem):
    smaller = FakeLibrary().reduced(problem, fake(1), H200)

    sizes = dict.fromkeys(["m", "n", "k", "batch", "size", "groups", "in_channels", "out_channels"])
    assert 0 < smaller.flops < 1e8
    assert dataclasses.asdict(smaller) | sizes == dataclasses.asdict(problem) | sizes


def test_the_search_finds_a_parameter_that_the_model_misjudges():
    # The model prefers few stages and knows nothing of order; the card wants 6 stages and order 3.
    space = itertools.product((64, 128, 256), (64, 128, 256), range(2, 7), range(4))
    configs = [Config.of("g", m=m, n=n, stages=s, order=o) for m, n, s, o in space]

    def tile_us(config):
        return 100 + 1024 / config.as_dict()["m"] + 1024 / config.as_dict()["n"]

    estimates = {c: tile_us(c) + c.as_dict()["stages"] for c in configs}
    truth = {c: tile_us(c) - 3 * c.as_dict()["stages"] - c.as_dict()["order"] for c in configs}

    times = {config: truth[config] for config in picking.opening(estimates, 12)}
    for _ in range(2):
        times |= {config: truth[config] for config in picking.relatives(estimates, times, 6)}

    by_estimate_alone = min(truth[config] for config in sorted(configs, key=estimates.get)[:24])
    assert min(times.values()) <= 1.02 * min(truth.values()) < by_estimate_alone
