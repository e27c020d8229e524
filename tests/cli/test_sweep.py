import json
import signal
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from reflectgym import InputError
from reflectgym.cli.main import main
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.sweeps.files import read_sweep
from reflectgym.experiment.sweeps.jobs import Job, pending, run_here
from reflectgym.io.files import read_records
from reflectgym.storage import tracking
from reflectgym.storage.run_folder import RunFolder, flattened
from reflectgym.trainers.rl.health import Health
from tests.cli.commands import QUICK, command, refusal, train

ROOT = Path(__file__).resolve().parents[2]
SWEEPS = sorted((ROOT / "sweeps").glob("*.yaml"))
PLAYING = """
program: evaluate.py
method: grid
parameters:
  policy: {values: [oracle, random]}
  env.reflection: {value: off}
  env.hops: {value: [1, 3]}
  rewards.mine.function: {value: "reward.py:mine"}
command: ["${env}", "${interpreter}", "${program}", profile=cpu, eval.limit=4, "${args_no_hyphens}"]
"""


def resolved(words):
    return dict(flattened(asdict(load_config(parse_arguments([*words, "profile=cpu"])))))


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_value_of_a_shipped_sweep_reaches_the_config_as_wandb_passes_it(path):
    document = yaml.safe_load(path.read_text())
    assert document["command"][-1] == "${args_no_hyphens}"
    assert (ROOT / document["program"]).exists() and read_sweep(path).runs
    choices = {
        key: spec.get("values") or [spec[bound] for bound in ("value", "min", "max") if bound in spec]
        for key, spec in document["parameters"].items()
    }
    for turn in range(max(map(len, choices.values()))):
        values = {key: options[turn % len(options)] for key, options in choices.items()}
        arguments = create_sweep_command_args({"args": {key: {"value": v} for key, v in values.items()}})
        found = resolved(arguments["args_no_hyphens"])
        assert {key: found.get(key, found.get(f"{key}.name")) for key in values} == values


def test_none_and_lists_arrive_as_wandb_spells_them():
    found = resolved(["eval.limit=None", "env.hops=[1, 3]", "lora.targets=['q_proj', 'v_proj']"])
    assert [found[key] for key in ("eval.limit", "env.hops", "lora.targets")] == [
        None,
        [1, 3],
        ["q_proj", "v_proj"],
    ]


@pytest.mark.slow
def test_a_sweep_survives_a_failed_run_and_then_does_only_what_is_left(tmp_path, capsys):
    (tmp_path / "sweep.yaml").write_text(PLAYING)
    (tmp_path / "reward.py").write_text(
        "import os\n\ndef mine(episode):\n"
        "    return 2 * ('guess' in episode.steps[0].action.text and os.path.exists('outage'))"
    )
    (tmp_path / "outage").touch()
    arguments = ["sweep", "sweep.yaml", "out=study", "jobs=2", "wandb.mode=disabled"]
    assert "1 of 2 runs failed" in refusal(capsys, *arguments)
    done = tmp_path / "study/policy=oracle/results.json"
    written = done.stat().st_mtime_ns
    (tmp_path / "outage").unlink()
    main(arguments)
    assert done.stat().st_mtime_ns == written
    assert [json.loads(done.read_text())["protocol"][key] for key in ("reflection", "hops")] == [
        "off",
        [1, 3],
    ]
    assert "| random | 1 | 0.000" in (tmp_path / "study/comparison/comparison.md").read_text()
    assert "was started with eval.limit=4, not 5" in refusal(capsys, *arguments, "eval.limit=5")


def test_a_random_sweep_draws_the_same_runs_and_more_with_a_higher_count():
    few, more = (read_sweep(ROOT / "sweeps/hyperparameters.yaml", count).runs for count in (5, 400))
    assert few == more[:5]
    rates = sorted(float(run["train.learning_rate"]) for run in more)
    assert rates[0] >= 3e-5 and 2e-4 < rates[200] < 4.5e-4 and rates[-1] <= 3e-3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grid", "annealing", "not one of: grid, random"),
        ("grid", "bayes", "has no end"),
        ("grid", "random", "has no end"),
        ("${args_no_hyphens}", "seed=0", "args_no_hyphens"),
        ("{value: off}", "{parameters: {a: {value: 1}}}", "no setting env.reflection.a"),
        ("[oracle, random]", "oracle", "not a list"),
        ("[oracle, random]", "[oracle, randon]", "Did you mean random"),
        ("env.hops", "env.hopz", "Did you mean env.hops"),
        ("parameters:", "params:", "it has no 'parameters'"),
        pytest.param(PLAYING, "", "it has no 'method'", id="empty"),
        pytest.param("[1, 3]", f"[&a [{'1,' * 1500}], {'*a,' * 1500}]", "is over 1,000,000", id="aliases"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, capsys, old, new, message):
    (tmp_path / "sweep.yaml").write_text(PLAYING.replace(old, new))
    (tmp_path / "reward.py").write_text("def mine(episode):\n    return 1")
    assert message in refusal(capsys, "sweep", "sweep.yaml", "out=study")
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_hydras_multirun_makes_a_run_of_each_value(tmp_path):
    fixed = ["policy=oracle", "profile=cpu", "eval.limit=2", "wandb.mode=disabled", "env.hops=[1,3]"]
    main(["evaluate", "-m", "env.reflection=off,step", *fixed, "out=many"])
    for mode in ("off", "step"):
        env = RunFolder.open(tmp_path / f"many/env.reflection={mode}").config()["env"]
        assert (env["reflection"], env["hops"]) == (mode, [1, 3])
    done = tmp_path / "many/env.reflection=off/results.json"
    written = done.stat().st_mtime_ns
    main(["evaluate", "-m", "env.reflection=choice(off)", *fixed, "out=many"])
    assert done.stat().st_mtime_ns == written


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=basic"]])
def test_hydras_multirun_checks_every_run_before_the_first(tmp_path, capsys, launcher):
    words = ["evaluate", "-m", "policy=oracle,'randon'", "seed=range(2)", "profile=cpu", "out=many"]
    assert "Did you mean random" in refusal(capsys, *words, *launcher)
    assert not (tmp_path / "many").exists()


def test_jobs_are_all_checked_first_and_a_finished_one_is_skipped(tmp_path):
    settings = {"policy.name": "oracle", "profile": "cpu", "eval.limit": "2", "wandb.mode": "disabled"}
    first, second = (Job("evaluate", settings | {"seed": seed}, tmp_path / seed) for seed in "01")
    with pytest.raises(InputError, match="Did you mean seed"):
        list(run_here([first, replace(second, settings=settings | {"sead": "1"})]))
    assert not first.folder.exists()
    assert [run.results()["n"] for run in run_here([first])] == [2]
    assert pending([first, second]) == [second]
    later = Job("evaluate", {"run": str(second.folder)}, tmp_path / "later")
    assert pending([second, later]) == [second, later]
    with pytest.raises(InputError, match="was started with seed=0, not 1"):
        pending([replace(second, folder=first.folder)])


def test_runs_that_share_a_warm_start_compute_it_once_and_get_the_same_adapter(tmp_path, capsys):
    def adapter(name, *settings):
        train(tmp_path / name, "warmup.cache=true", "warmup.learning_rate=0.0123", *settings)
        weights = (tmp_path / name / "checkpoints/warm_start/adapter_model.safetensors").read_bytes()
        return weights, "from the cache" in capsys.readouterr().err

    first, _ = adapter("first", "algo=sft")
    own = f"algo.estimator={ROOT / 'examples/my_estimator.py'}:above_median"
    assert adapter("second", "algo=dapo", own) == (first, True)
    assert adapter("third", "algo=sft", "lora.alpha=8")[1] is False
    logs = [read_records(tmp_path / name / "metrics.jsonl") for name in ("first", "second")]
    assert len({str([line["loss"] for line in log if line["phase"] == "warm_start"]) for log in logs}) == 1
    assert [any(line["phase"] == "rl" for line in log) for log in logs] == [False, True]


def test_the_best_checkpoint_is_chosen_on_validation_tasks(tmp_path, monkeypatch):
    from reflectgym.evaluation.evaluator import Evaluator

    evaluate, scores = Evaluator.evaluate, iter([0.2, 0.7, 0.1])

    def scripted(self, *arguments):
        done = evaluate(self, *arguments)
        done.results["metrics"]["success"] = next(scores) if self.env.split == "validation" else 1.0
        return done

    monkeypatch.setattr(Evaluator, "evaluate", scripted)
    reward = "rewards.mine.function=tests.helpers:length_reward"
    train(tmp_path / "run", "train.steps=3", "train.save_every=1", "train.validation_tasks=2", reward)
    saved = {path.parent.name: path.read_bytes() for path in tmp_path.glob("run/checkpoints/*/*.safetensors")}
    assert saved["step-1"] != saved["best"] == saved["step-2"] != saved["step-3"]


def test_sigterm_saves_the_adapter_and_ends_the_run_cleanly(tmp_path, monkeypatch):
    monkeypatch.setattr(Health, "warnings", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as stopped:
        command("train", tmp_path / "run", *QUICK)
    assert stopped.value.code == 130
    assert (tmp_path / "run/checkpoints/stopped/adapter_model.safetensors").exists()


def test_wandb_gets_the_resolved_config_a_step_metric_and_the_episodes(tmp_path, monkeypatch):
    start, seen = tracking._start_wandb, {"logs": [], "axes": {}}

    def watched(*arguments):
        run = start(*arguments)
        seen.update(config=dict(run.config), offline=run.offline)
        monkeypatch.setattr(run, "log", lambda values: seen["logs"].append(values))
        monkeypatch.setattr(
            run, "define_metric", lambda name, step_metric: seen["axes"].update({name: step_metric})
        )
        return run

    monkeypatch.setattr(tracking, "_start_wandb", watched)
    main(["evaluate", "policy=oracle", "profile=cpu", "eval.limit=3"])
    assert seen["offline"] and seen["config"]["resolved"]["env"]["name"] == "toolworld"
    assert seen["axes"] == {"eval/*": "eval/step"}
    scores, table = seen["logs"]
    assert scores["eval/success"] == 1 and isinstance(table["episodes"], wandb.Table)
    assert table["episodes"].get_column("outcome") == ["solved"] * 3


def test_wandb_gets_a_run_each_time_and_the_users_own_run_is_left_alone(tmp_path):
    with wandb.init(mode="offline", dir=tmp_path) as mine:
        for name in "ab":
            with tracking.Tracker(RunFolder.create(tmp_path / name, {}), mode="offline") as tracker:
                tracker.log("eval", 0, {"success": 1})
                tracker.log_table("episodes", [{"task": name}])
            assert wandb.run is mine and "resolved" not in mine.config
        mine.log({"still": 1})
        assert mine.summary["still"] == 1 and "eval/success" not in dict(mine.summary)
    assert len({path.name for path in tmp_path.glob("[ab]/wandb/offline-*/run-*.wandb")}) == 2


@pytest.fixture
def agent(monkeypatch):
    """What W&B's agent sets before it starts a run."""
    wandb.teardown()
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "agents1")
    yield
    wandb.teardown()


def test_wandb_logs_to_the_run_that_a_sweeps_agent_chose(tmp_path, agent):
    with tracking.Tracker(RunFolder.create(tmp_path / "a", {}), mode="offline") as tracker:
        tracker.log("eval", 0, {"success": 1})
    assert [path.name for path in tmp_path.glob("a/wandb/offline-*/*.wandb")] == ["run-agents1.wandb"]


def test_wandb_joins_an_agents_run_that_the_user_has_started(tmp_path, agent):
    with wandb.init(mode="offline", dir=tmp_path) as mine:
        with tracking.Tracker(RunFolder.create(tmp_path / "a", {"seed": 3}), mode="offline") as tracker:
            tracker.log("eval", 0, {"success": 1})
        assert wandb.run is mine and mine.config["resolved"] == {"seed": 3}
        assert mine.summary["eval/success"] == 1
