import csv
from itertools import product

import numpy as np
import pytest

from reflectgym import InputError
from reflectgym.cli.main import main
from reflectgym.evaluation import seeds
from reflectgym.evaluation.compare import api
from reflectgym.evaluation.compare.comparison import compare
from reflectgym.evaluation.compare.groups import find_runs, group_runs
from reflectgym.evaluation.report.curves import curve, rl_log
from reflectgym.storage.run_folder import RunFolder
from tests.runs import rl_lines, scoring, write_run


def solving(count):
    return [1] * count + [0] * (20 - count)


def study(folder, seeds=5, **solved):
    """Each seed solves one task more than the one before it."""
    for algo, count in solved.items():
        for seed in range(seeds):
            log = rl_lines([0.1 * seed, 0.5])
            write_run(
                folder / f"algo={algo},seed={seed}", solving(count + seed), algo, seed, solving(seed), log=log
            )
    return find_runs([folder])


def test_the_statistics_on_worked_examples():
    assert seeds.interquartile_mean(np.array([100, 1, 2, 3, -50])) == 2
    assert seeds.chance_of_improvement(np.array([0.1 + 0.2, 0.5]), np.array([0.3, 0.4])) == 2.5 / 4


@pytest.mark.parametrize("transpose", [False, True])
def test_an_interval_is_as_wide_as_the_spread_of_seeds_or_of_tasks_alone_makes_it(transpose):
    scores = np.tile([0.0, 1.0], (400, 200))
    found = seeds.estimate(seeds.mean, scores.T if transpose else scores)
    assert (found.value, found.low, found.high) == pytest.approx((0.5, 0.451, 0.549), abs=0.003)


def test_pairing_takes_out_what_seeds_and_tasks_share():
    scores = (np.random.default_rng(0).random((5, 1)) + np.random.default_rng(1).random((1, 3000))) / 2
    paired, apart = (seeds.estimate(seeds.difference, scores + 0.01, scores, paired=p) for p in (True, False))
    assert 0 < paired.low < 0.01 < paired.high < 0.02
    assert apart.low < 0 < apart.high


def test_methods_are_ranked_against_grpo_and_their_warm_starts(tmp_path):
    comparison = compare(study(tmp_path, dapo=14, grpo=7, rloo=8, gspo=1))
    assert [(m.label, m.verdict) for m in comparison.methods] == [
        ("dapo", "better"),
        ("rloo", "can't tell"),
        ("grpo", "baseline"),
        ("gspo", "worse"),
    ]
    best = comparison.methods[0]
    found = [one.value for one in (best.mean, best.iqm, best.gain, best.difference, best.improvement)]
    assert found == pytest.approx([0.8, 0.8, 0.7, 0.35, 1])


def test_two_seeds_are_too_few_to_tell(tmp_path):
    comparison = compare(study(tmp_path, seeds=2, dapo=18, grpo=1))
    assert comparison.methods[0].verdict == "too few seeds"
    assert "too few seeds" in comparison.notes[1]


def test_a_label_names_what_differs_and_no_more(tmp_path):
    for name, algo, rate, steps in [
        ("a", "grpo", 1, 5),
        ("b", "grpo", 2, 5),
        ("c", "dapo", 1, 5),
        ("d", "sft", 1, 0),
    ]:
        train = {"learning_rate": rate, "steps": steps, "micro_batch": name}
        write_run(tmp_path / name, [1], algo, settings={"train": train})
    write_run(tmp_path / "e", [1], settings={"train": {"learning_rate": 9}}, training=None)
    assert list(group_runs(find_runs([tmp_path]))) == [
        *(f"{algo} train.learning_rate={rate}" for algo, rate in [("dapo", 1), ("grpo", 1), ("grpo", 2)]),
        *("sft", "untrained"),
    ]


def test_a_label_shows_a_change_to_a_preset(tmp_path):
    write_run(tmp_path / "a", [1])
    write_run(tmp_path / "b", [1], "dapo", given=["algo.loss"])
    assert list(group_runs(find_runs([tmp_path]))) == ["dapo algo.loss=dapo", "grpo algo.loss=grpo"]


def test_an_interval_over_five_seeds_is_about_students():
    runs = np.array([[0.4], [0.46], [0.5], [0.53], [0.61]])
    found = seeds.estimate(seeds.mean, np.tile(runs, 500))
    assert (found.high - found.low) / 2 == pytest.approx(2.776 * runs.std(ddof=1) / 5**0.5, rel=0.1)


def test_a_metric_that_is_better_low_and_applies_to_some_episodes(tmp_path):
    for seed, (algo, rates) in product(
        range(3), {"grpo": [0.6, 0.8, None], "dapo": [None, 0.1, 0.2]}.items()
    ):
        episodes = scoring([1] * 30)
        for episode, rate in zip(episodes, rates * 10, strict=True):
            episode.metrics |= {"wasted_call_rate": rate} if rate else {}
        write_run(tmp_path / f"{algo}{seed}", episodes, algo, seed)
    best, other = compare(find_runs([tmp_path]), "wasted_call_rate").methods
    assert (best.label, best.verdict, best.improvement.value) == ("dapo", "better", 1)
    assert (best.mean.value, other.mean.value) == pytest.approx((0.15, 0.7))


def test_what_an_environment_says_of_its_data_must_agree(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / str(seed), [1], seed=seed, described=["edition"], edition=seed)
    with pytest.raises(InputError, match="differ in edition"):
        compare(find_runs([tmp_path]))


def test_other_protocols_are_refused_by_name_unless_allowed(tmp_path):
    write_run(tmp_path / "a", [1, 0], max_steps=4)
    write_run(tmp_path / "b", [1, 1], "dapo", max_steps=6, rl_episodes=128)
    with pytest.raises(InputError, match=r"differ in max_steps: .*a has 4, and .*b has 6"):
        compare(find_runs([tmp_path]))
    notes = " ".join(compare(find_runs([tmp_path]), allow=["max_steps"]).notes)
    assert "protocols differ in max_steps" in notes
    assert "budgets differ" in notes


def test_no_run_counts_twice_and_none_is_left_out_in_silence(tmp_path, capsys):
    write_run(tmp_path / "a", [1] * 49 + [None])
    write_run(tmp_path / "b", [0] * 49 + [1], seed=1)
    RunFolder.create(tmp_path / "unfinished", {"algo": {"name": "grpo"}, "seed": 2})
    comparison = compare(find_runs([tmp_path, tmp_path / "a"]))
    assert comparison.methods[0].mean.value == 0.51
    assert (comparison.methods[0].n, comparison.methods[0].errors) == (99, 1)
    assert "did not finish" in capsys.readouterr().err
    write_run(tmp_path / "copy", [1, 0, 1])
    with pytest.raises(InputError, match="would count as two seeds"):
        compare(find_runs([tmp_path]))


def test_curves_meet_on_one_axis_and_stop_where_a_seed_does(tmp_path):
    logs = [
        rl_log(write_run(tmp_path / "a", [1], log=rl_lines([0, 0.2, 0.4, 0.6, 0.8], per_step=8))),
        rl_log(write_run(tmp_path / "b", [1], log=rl_lines([0.4, 0.8], per_step=16))),
    ]
    line = curve(logs, "success", "episodes")
    assert (line.x, line.y) == ([16, 32], pytest.approx([0.3, 0.7]))
    assert (line.low[0], line.high[0]) == (0, 1)
    line = curve(logs, "return", "episodes", of_episodes=False)
    assert line.high[0] == pytest.approx(0.3 + 12.706 * 0.1, abs=1e-3)
    assert curve(logs, "success", "time").x == [1, 2]


def test_the_command_writes_every_form(tmp_path, capsys):
    study(tmp_path / "runs", seeds=3, dr_grpo=14, grpo=7)
    main(["compare", *map(str, (tmp_path / "runs").iterdir()), f"out={tmp_path / 'out'}", "x=tokens"])
    assert "+0.350" in capsys.readouterr().out
    first = next(csv.DictReader((tmp_path / "out/comparison.csv").open()))
    assert (first["method"], float(first["mean"]), first["verdict"]) == (
        "dr_grpo",
        pytest.approx(0.75),
        "better",
    )
    assert r"dr\_grpo & 3 & 0.750" in (tmp_path / "out/comparison.tex").read_text()
    assert r"95\% intervals" in (tmp_path / "out/comparison.tex").read_text()
    assert "| dr_grpo | 3 | 0.750" in (tmp_path / "out/comparison.md").read_text()
    assert all(
        (tmp_path / "out" / name).stat().st_size for name in ("curves.png", "scores.pdf", "report.html")
    )


def test_python_compares_runs_and_writes_only_where_it_is_told_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study(tmp_path / "runs", seeds=3, dapo=14, grpo=7)
    before = set(tmp_path.rglob("*"))
    comparison = api.compare("runs", tmp_path / "runs/algo=dapo,seed=0", against="dapo", allow="max_steps")
    assert set(tmp_path.rglob("*")) == before
    assert "Against dapo" in str(comparison) and "-0.350" in str(comparison)
    assert str(comparison).endswith(comparison.notes[-1])
    written = api.compare("runs", out="python")
    main(["compare", "runs", "out=command"])
    assert written._repr_markdown_() == (tmp_path / "command/comparison.md").read_text()
    python, command = (
        {
            path.name: path.read_bytes()
            for path in (tmp_path / out).iterdir()
            if path.suffix not in (".pdf", ".json")
        }
        for out in ("python", "command")
    )
    assert python == command


@pytest.mark.parametrize(
    ("runs", "keywords", "message"),
    [
        ((), {}, "nothing to compare"),
        ((["a"],), {}, r"compare\(\*runs\)"),
        (("a",), {"x": "steps"}, "x=steps"),
    ],
)
def test_python_refuses_what_it_cannot_compare(runs, keywords, message):
    with pytest.raises(InputError, match=message):
        api.compare(*runs, **keywords)


def test_a_run_with_no_system_prompt_on_record_had_the_built_in_one(tmp_path):
    write_run(tmp_path / "older", [1])
    write_run(tmp_path / "newer", [1], seed=1, settings={"env": {"system_prompt": None}}, inputs={})
    assert [len(method.runs) for method in api.compare(tmp_path).methods] == [2]
    own = {"system_prompt": "Be brief."}
    write_run(tmp_path / "own", [1], settings={"env": own}, inputs={}, **own)
    for other in ("older", "newer"):
        with pytest.raises(InputError, match="differ in system_prompt"):
            api.compare(tmp_path / other, tmp_path / "own")
    assert len(api.compare(tmp_path, allow=["system_prompt"]).methods) == 2


@pytest.mark.parametrize(("spent", "differ"), [(1010, False), (700, True)])
def test_runs_that_used_up_one_budget_of_tokens_may_differ_in_episodes(tmp_path, spent, differ):
    budget = {"train": {"tokens": 1000}}
    write_run(tmp_path / "a", [1, 0], settings=budget, rl_tokens=1040)
    write_run(tmp_path / "b", [1, 1], "dapo", settings=budget, rl_episodes=128, rl_tokens=spent)
    assert ("budgets differ" in " ".join(compare(find_runs([tmp_path])).notes)) == differ
