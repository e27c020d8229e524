"""Scores set by set, their average, and the table of them."""

import csv

import numpy as np
import pytest

from reflectgym import write_action
from reflectgym.cli.main import main
from reflectgym.envs import make_env
from reflectgym.errors import ServiceError
from reflectgym.evaluation import seeds
from reflectgym.evaluation.evaluator import EvalSettings, Evaluator
from reflectgym.evaluation.statistics import average_interval, mean_interval
from reflectgym.policies import OraclePolicy
from tests.cli.commands import command
from tests.envs.qa_data import passages
from tests.envs.suite_data import write_lines


@pytest.fixture
def data(tmp_path):
    """Answering "right" scores 1/4 on the large set and 1 on the small one."""
    rows = [{"question": f"Large {n}?", "answer": "wrong" if n % 4 else "right"} for n in range(60)]
    write_lines(tmp_path / "qa/nq_test.jsonl", rows)
    write_lines(tmp_path / "qa/R&D_50%/test.jsonl", [{"question": "Small?", "answer": "right"}])
    return write_lines(tmp_path / "qa/corpus.jsonl", passages()).parent


def test_the_average_weighs_each_set_alike_everywhere(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(OraclePolicy, "act", lambda *_: write_action(answer="right"))
    for seed in (0, 1):
        words = ["env=qa", f"env.data={data}", "policy=oracle", f"seed={seed}", r"name=[a]_\b"]
        results = command("evaluate", tmp_path / f"runs/{seed}", *words)
    assert (results["metrics"]["em"], results["average"]["metrics"]["em"]) == (16 / 61, 0.625)
    assert "average of 2 sets 0.625" in " ".join(capsys.readouterr().out.split())
    assert "average of 2 sets" in (tmp_path / "runs/1/report.html").read_text()
    main(["compare", str(tmp_path / "runs"), f"out={tmp_path / 'table'}"])
    lines = (tmp_path / "table/sets.tex").read_text().splitlines()
    assert r"Method & NQ & R\&D\_50\% & Avg. \\" in lines
    assert r"{}[a]\_\textbackslash{}b & 25.0 & 100.0 & 62.5 \\" in lines
    *_, average = csv.DictReader((tmp_path / "table/sets.csv").open())
    ends = [float(average[end]) for end in ("low", "high")]
    assert ends == pytest.approx(results["average"]["intervals"]["em"])


def test_a_small_set_that_was_lost_leaves_no_score(data, monkeypatch):
    class Unlucky(OraclePolicy):
        def act(self, env, generator=None):
            if env.episode.task.question == "Small?":
                raise ServiceError("down")
            return super().act(env)

    monkeypatch.setattr("reflectgym.policies.rollout.RETRY_PAUSES", ())
    with pytest.raises(ServiceError, match="1 of 1 episodes of R&D"):
        Evaluator(make_env("qa", data=data, split=None), EvalSettings()).evaluate(Unlucky(), 0)


@pytest.mark.parametrize("seed_count", [1, 5])
def test_the_averages_interval_keeps_its_coverage(seed_count):
    generator, chances, sizes, covered = np.random.default_rng(0), [0.45, 0.3, 0.15], [300, 100, 25], []
    for _ in range(300):
        luck = generator.uniform(-0.12, 0.12, (seed_count, 1)) * (seed_count > 1)  # the same on every set
        sets = [
            (generator.random((seed_count, size)) < chance + luck) * 1.0
            for chance, size in zip(chances, sizes, strict=True)
        ]
        found = seeds.average_over_sets(sets)
        covered.append(found.low <= np.mean(chances) <= found.high)
    assert 0.93 <= np.mean(covered) < 1
    alone = average_interval([one[0].mean() for one in sets], [mean_interval(one[0]) for one in sets])
    first = seeds.average_over_sets([one[:1] for one in sets])
    assert (first.low, first.high) == pytest.approx(alone)
