"""Which runs are one method, what it is called, and which is the baseline."""

import csv
import io

import pytest

from reflectgym import InputError
from reflectgym.algorithms import GRPO
from reflectgym.evaluation.compare import groups
from reflectgym.evaluation.compare.comparison import compare
from reflectgym.evaluation.compare.groups import find_runs, group_runs
from reflectgym.settings import by_key
from tests.runs import write_run


def trained(path, estimator="grpo", seed=0, code=None, algo="grpo", **settings):
    settings |= {"algo": {"name": algo, "estimator": estimator}, "given": ["algo.estimator"]}
    inputs = {"algo.estimator": code} if code else {}
    return write_run(path, [1, 0], algo, seed, settings=settings, inputs=inputs, given=["algo.estimator"])


def labels(folder):
    return {label: len(runs) for label, runs in group_runs(find_runs([folder])).items()}


def test_grpo_is_the_baseline_and_a_path_is_labelled_by_its_file(tmp_path):
    for index, estimator in enumerate(["/home/ana/ranks.py:by_rank", "gigpo", "grpo"]):
        trained(tmp_path / str(index), estimator)
    assert compare(find_runs([tmp_path])).baseline == "algo.estimator=grpo"
    assert compare(find_runs([tmp_path]), against="grpo").baseline == "algo.estimator=grpo"
    assert "algo.estimator=ranks.py:by_rank" in labels(tmp_path)


def test_grpo_is_the_baseline_where_labels_name_other_settings_too(tmp_path):
    for index, (algo, rate) in enumerate([("cispo", 1), ("grpo", 2)]):
        trained(tmp_path / str(index), algo=algo, train={"learning_rate": rate})
    assert compare(find_runs([tmp_path])).baseline == "grpo train.learning_rate=2"


def test_the_baseline_is_the_grpo_that_training_means():
    assert (
        groups.PLAIN_GRPO.items() <= {f"algo.{key}": value for key, value in by_key(GRPO()).items()}.items()
    )


def test_files_of_one_name_keep_as_much_of_their_paths_as_tells_them_apart(tmp_path):
    for folder in ("old", "new"):
        trained(tmp_path / folder, f"/home/ana/{folder}/ranks.py:f")
    assert list(labels(tmp_path)) == [f"algo.estimator={folder}/ranks.py:f" for folder in ("new", "old")]


def test_a_name_labels_one_method_and_no_other(tmp_path):
    trained(tmp_path / "a", name=None)
    trained(tmp_path / "b", "/home/ana/ranks.py:f", name="Ranked")
    trained(tmp_path / "c", "/home/ana/ranks.py:f", seed=1, name="Ranked", trust=True)
    assert labels(tmp_path) == {"Ranked": 2, "grpo": 1}
    assert compare(find_runs([tmp_path])).baseline == "grpo"
    trained(tmp_path / "d", "gigpo", seed=2, name="Ranked")
    with pytest.raises(InputError, match=r"both Ranked, but .*ranks\.py:f .*gigpo"):
        labels(tmp_path)


def test_a_name_stays_text_in_every_export(tmp_path):
    trained(tmp_path / "a", name="=SUM(1,2)")
    trained(tmp_path / "b", "gigpo", name="[v2] *50%* \\input{x}")
    comparison = compare(find_runs([tmp_path]))
    rows = list(csv.DictReader(io.StringIO(comparison.as_csv())))
    assert [row["method"] for row in rows] == ["'=SUM(1,2)", "[v2] *50%* \\input{x}"]
    assert "\n" + r"{}[v2] *50\%* \textbackslash{}input\{x\} &" in comparison.as_latex()
    assert r"| \[v2\] \*50%\* \\input{x} |" in comparison.as_markdown()


def test_other_code_at_one_path_is_another_method_and_a_moved_file_is_not(tmp_path):
    trained(tmp_path / "a", "/home/ana/ranks.py:f", 0, "aaaaaaaaaaaa")
    trained(tmp_path / "b", "/mnt/copy/ranks.py:f", 1, "aaaaaaaaaaaa")
    trained(tmp_path / "c", "/home/ana/ranks.py:f", 2, "bbbbbbbbbbbb")
    assert labels(tmp_path) == {"algo.estimator@aaaaaa": 2, "algo.estimator@bbbbbb": 1}


def test_another_file_behind_a_tool_is_another_examination(tmp_path):
    for seed, digest in enumerate(["aaaaaaaa", "bbbbbbbb"]):
        write_run(tmp_path / str(seed), [1, 0], seed=seed, inputs={"env.tools": digest})
    with pytest.raises(InputError, match=r"differ in env\.tools: .*allow=env\.tools"):
        compare(find_runs([tmp_path]))
    assert len(compare(find_runs([tmp_path]), allow=["env.tools"]).methods) == 2


def test_a_run_that_recorded_no_inputs_is_compared_and_that_is_said(tmp_path):
    write_run(tmp_path / "a", [1, 0])
    write_run(tmp_path / "b", [1, 0], "dapo", inputs={"env.tools": "aaaaaaaa"})
    assert "did not record the code or the files behind env.tools" in compare(find_runs([tmp_path])).notes[-1]


@pytest.mark.parametrize("key", ["tool_timeout", "board_size"])
def test_any_setting_of_an_environment_makes_the_examination(tmp_path, key):
    for size in (1, 2):
        write_run(tmp_path / str(size), [1], settings={"env": {key: size}}, **{key: size})
    with pytest.raises(InputError, match=f"differ in {key}"):
        compare(find_runs([tmp_path]))


@pytest.mark.parametrize("section", ["policy", "lora"])
def test_a_newer_setting_parts_a_run_from_an_older_one_only_if_it_was_given(tmp_path, section):
    for folder, given in {"default": [], "set": [f"{section}.novel"]}.items():
        write_run(tmp_path / folder / "old", [1])
        write_run(tmp_path / folder / "new", [1], seed=1, settings={section: {"novel": 3}, "given": given})
    assert labels(tmp_path / "default") == {"grpo": 2}
    assert labels(tmp_path / "set") == {"grpo": 1, f"{section}.novel=3": 1}
