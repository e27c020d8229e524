from reflectgym.evaluation.compare.groups import find_runs, group_runs
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.training import training_config
from tests.cli.commands import command, train


def test_runs_that_were_trained_differently_and_evaluated_alike_stay_apart(tmp_path):
    for seed, rate in enumerate([0, 0.3]):
        train(
            tmp_path / str(seed), "algo=sft", f"seed={seed}", f"env.faults.rate={rate}", "env.train_tasks=20"
        )
        command("evaluate", tmp_path / f"alike/{seed}", f"run={tmp_path / str(seed)}", "env.faults.rate=0.3")
    assert list(group_runs(find_runs([tmp_path / "alike"]))) == ["sft", "trained.env.faults.rate=0.0"]


def test_a_setting_that_an_algorithm_does_not_read_is_named(capsys):
    for algo in ("gigpo", "grpo"):
        training_config({"profile": "cpu", "algo.name": algo, "algo.gamma": "0.5"})
    assert capsys.readouterr().err == "Warning: algo.gamma= does nothing under algo=grpo.\n"
    assert load_config({"profile": "cpu", "algo.ratio": "none"}).algo.ratio == "none"
