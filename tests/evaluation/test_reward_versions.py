"""Returns under different versions of the rewards never stand together. Task scores do."""

import json
import re

import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.evaluation.compare.api import compare
from reflectgym.evaluation.compare.files import write_comparison_report
from reflectgym.evaluation.evaluator import EvalSettings, Evaluator
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.policies.scripted import OraclePolicy
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.saves import ResumeFolder
from tests.runs import rl_lines, write_run


def trained(folder, seed, version=None, algo="grpo"):
    known = {"rewards_version": version} if version else {}
    training = {"algo": algo, "seed": seed, "rl_episodes": 64 * (algo == "grpo"), **known}
    log = [{**line, "reward/answer": 0.5} for line in rl_lines([0.2, 0.4])]
    return write_run(folder / str(seed), [1, 0], algo, seed, log=log, training=training, **known)


def groups_in_report(folder):
    page = write_comparison_report(compare(folder), folder / "both.html").read_text()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["groups"]


def test_task_scores_compare_across_versions_and_returns_do_not(tmp_path):
    trained(tmp_path, 0), trained(tmp_path, 1, 2)
    comparison = compare(tmp_path)
    found = {method.label: method.mean.value for method in comparison.methods}
    assert found == {"trained.rewards_version=1": 0.5, "trained.rewards_version=2": 0.5}
    assert any("reflectgym rescore" in note for note in comparison.notes)
    for metric in ("return", "reward/answer"):
        with pytest.raises(InputError, match=r"versions 1 and 2 .* reflectgym rescore"):
            compare(tmp_path, metric=metric)
    for group in groups_in_report(tmp_path):
        assert (list(group["curves"]), group["rewards"]) == (["success", "entropy"], {})
        assert [(one["return"], one["steps"][0]["rewards"]) for one in group["episodes"]] == [(None, {})] * 2


def test_returns_under_one_version_are_shown(tmp_path):
    trained(tmp_path, 0), trained(tmp_path, 1, 1)
    (group,) = groups_in_report(tmp_path)
    assert {"return", "reward/answer"} < group["curves"].keys() and group["rewards"] == {"answer": 0.5}


def test_runs_with_no_rl_are_one_method_under_any_version(tmp_path):
    trained(tmp_path, 0, algo="sft"), trained(tmp_path, 1, 2, "sft"), trained(tmp_path, 2, 2)
    assert {method.label: len(method.runs) for method in compare(tmp_path).methods} == {"grpo": 1, "sft": 2}


def test_training_records_its_version_and_a_later_evaluation_leaves_that_alone():
    results, record = {"protocol": {"rewards_version": 7}}, {"seed": 0}
    assert with_origin(results, Origin({}, training=record))["protocol"]["training"]["rewards_version"] == 7
    assert with_origin(results, Origin({}, training=record, run="old"))["protocol"]["training"] == {"seed": 0}


@pytest.mark.parametrize("pinned", [None, REWARDS_VERSION + 1])
def test_a_run_that_was_stopped_under_another_version_does_not_resume(tmp_path, pinned):
    evaluator = Evaluator(make_env("toolworld", tools=8, hops=[1], train_tasks=1), EvalSettings(limit=2))
    saves = ResumeFolder(tmp_path / "resume")
    for _ in range(2):
        results = evaluator.evaluate(OraclePolicy(), 0, saves=saves).results
        assert results["protocol"]["rewards_version"] == REWARDS_VERSION
    pin = saves.folder / "rewards_version.json"
    pin.write_text(str(pinned)) if pinned else pin.unlink()
    for _ in range(2):
        with pytest.raises(InputError, match=f"started under version {pinned or 1} of the rewards"):
            evaluator.evaluate(OraclePolicy(), 0, saves=saves)
