"""Intervals keep their coverage near 0 and 1, with few tasks and with few seeds."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from reflectgym import Episode, Task
from reflectgym.cli.main import main
from reflectgym.cli.results import print_results
from reflectgym.evaluation import seeds
from reflectgym.evaluation.report.curves import curve, rl_log
from reflectgym.evaluation.scores import paired_gain, score_episodes
from reflectgym.evaluation.seeds import estimate, mean
from reflectgym.evaluation.statistics import change_interval, mean_interval, share_interval, summarise
from reflectgym.storage.run_folder import RunFolder
from tests.runs import rl_lines, scoring, write_run

ROOT = Path(__file__).resolve().parents[2]
OF_ONE_RUN = ("success", "f1", "rounds", "gain", "verdicts", "sparse_verdicts")
OVER_SEEDS = ("mean", "partial_mean", "iqm", "no_difference", "paired_difference", "difference")


def interval(values):
    return summarise({"score": value} for value in values)["intervals"]["score"]


@pytest.mark.parametrize(("solved", "tasks"), [(0, 80), (7, 7), (1, 12), (33, 70)])
def test_a_rate_has_scipys_exact_interval(solved, tasks):
    expected = stats.binomtest(solved, tasks).proportion_ci()
    assert interval([1] * solved + [0] * (tasks - solved)) == pytest.approx(tuple(expected))


def test_scores_that_are_all_alike_leave_room_on_both_sides():
    unseen = 1 - 0.025 ** (1 / 8)
    assert interval([0.5] * 8) == pytest.approx([0.5 - unseen / 2, 0.5 + unseen / 2])
    gain = paired_gain(scoring([1] * 8), scoring([1] * 8), "success")
    assert gain["interval"] == pytest.approx([-unseen, unseen])


@pytest.mark.parametrize("statistic", [seeds.mean, seeds.interquartile_mean])
def test_seeds_that_solve_the_same_few_tasks_are_no_surer_than_one(statistic):
    found = seeds.estimate(statistic, np.ones((4, 6)))
    assert (found.low, found.high) == pytest.approx((0.025 ** (1 / 6), 1))


def test_a_lead_on_three_tasks_proves_nothing():
    scores = np.ones((3, 3)), np.zeros((3, 3))
    assert seeds.estimate(seeds.difference, *scores, paired=True).low < 0
    assert seeds.estimate(seeds.chance_of_improvement, *scores, paired=True).low < 0.5


@pytest.mark.parametrize("runs", [[[0, 0], [0, 0.25], [0, 0]], [[0, 0, 0]], [[1, 1], [1, 0.5], [1, 1]]])
def test_a_curves_band_has_a_width_and_stays_in_the_range_of_a_rate(tmp_path, runs):
    logs = [rl_log(write_run(tmp_path / str(n), [1], log=rl_lines(rates))) for n, rates in enumerate(runs)]
    line = curve(logs, "success", "episodes")
    assert all(0 <= low < high - 0.1 and high <= 1 for low, high in zip(line.low, line.high, strict=True))


def test_a_stored_run_is_shown_with_intervals_from_its_episodes(tmp_path, capsys):
    run = RunFolder.open(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "old"))
    before = run.results()
    main(["report", str(run.path)])
    print_results(before, run)
    for text in ((run.path / "report.html").read_text(), capsys.readouterr().out):
        assert "1.000 [.54,1.00]" in text and "+0.000 [-.46,.46]" in text and "[1.00,1.00]" not in text
    assert run.results() == before


@pytest.mark.parametrize("kind", [*OF_ONE_RUN, *OVER_SEEDS, "improvement", "curve"])
def test_coverage_in_simulation(kind):
    simulation = runpy.run_path(str(ROOT / "benchmarks/interval_coverage.py"))
    cells = [(0.01, 20, 1.5, 3, 0.2), (0.9, 5, 0, 10, 0), (0.05, 200, 0, 5, 0.6), (0.5, 100, 1.5, 3, 0.2)]
    for cell in cells:
        world = simulation["World"](*(cell[:3] if kind in OF_ONE_RUN else cell))
        assert simulation["measure"](simulation[kind], world, 200)[0] >= 0.92, world


def test_the_variants_of_one_scenario_count_as_one_task():
    scenarios = np.array([1.0] * 3 + [0.0] * 7)
    variants, clusters = np.repeat(scenarios, 4), [f"s{index // 4}" for index in range(40)]
    expected = pytest.approx(share_interval(0.3, 10))
    assert mean_interval(variants, clusters=clusters) == expected
    found = estimate(mean, variants[None], clusters=clusters)
    assert (found.low, found.high) == expected
    tasks = [Task(str(index), "?", cluster=name) for index, name in enumerate(clusters)]
    played = [Episode(task, metrics={"success": value}) for task, value in zip(tasks, variants, strict=True)]
    assert score_episodes(played, [])["intervals"]["success"] == expected
    before = [Episode(task, metrics={"success": 0.0}) for task in tasks]
    assert paired_gain(before, played, "success")["interval"] == pytest.approx(
        change_interval(0 * scenarios, scenarios)
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_clusters_of_uneven_size_keep_the_coverage(rate):
    generator, covered = np.random.default_rng(0), []
    for _ in range(400):
        names = np.repeat(np.arange(14), generator.integers(1, 21, 14))
        values = (generator.random(14) < rate)[names]
        low, high = mean_interval(values, clusters=[f"s{name}" for name in names])
        covered.append(low <= rate <= high)
    assert np.mean(covered) >= 0.94
