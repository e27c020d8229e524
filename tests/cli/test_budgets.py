"""What is measured depends on the model and the settings, and never on the machine."""

import json
from dataclasses import asdict

import pytest

from reflectgym.cli.main import main
from reflectgym.experiment.evaluating import evaluation_config
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.storage.run_folder import RunFolder, flattened
from tests.cli.commands import command, refusal, train
from tests.envs.test_wikipedia import LINES

SPEED = {
    "profile",
    "policy.batch_size",
    "policy.device",
    "policy.dtype",
    "policy.draft_tokens",
    "train.gradient_checkpointing",
}
SERVED = ["endpoint.url=http://127.0.0.1:1/v1", "endpoint.model=large"]


def settings(*words):
    return dict(flattened(asdict(load_config(parse_arguments(words)))))


@pytest.mark.parametrize("env", ["toolworld", "hotpotqa", "gsm8k"])
@pytest.mark.parametrize(
    "words",
    [
        ["policy=endpoint", *SERVED, "model=unused"],
        ["policy=react", *SERVED, "model=unused"],
        ["model=someone/large-model"],
        ["model=HuggingFaceTB/SmolLM2-135M-Instruct"],
        ["model=someone/large-model", "algo=autoact"],
    ],
)
def test_a_profile_changes_only_speed_and_memory(env, words):
    cpu, gpu = (settings(f"env={env}", f"profile={profile}", *words) for profile in ("cpu", "gpu"))
    assert {key for key in cpu if cpu[key] != gpu[key]} <= SPEED


@pytest.mark.parametrize("words", [["policy=endpoint", *SERVED], ["policy=cot", *SERVED], ["policy=oracle"]])
def test_the_small_models_limits_are_not_put_on_another_policy(words):
    config = evaluation_config(parse_arguments(["env=hotpotqa", "profile=cpu", *words]))
    assert (config.policy.max_action_tokens, config.env.result_chars) == (512, 2000)


def test_a_small_model_keeps_its_limits_in_a_folder_and_on_a_server():
    name = "SmolLM2-135M-Instruct"
    for words in ([f"model=copies/{name}"], ["policy=endpoint", SERVED[0], f"endpoint.model={name}"]):
        found = settings("env=hotpotqa", "profile=gpu", *words)
        assert (found["policy.max_action_tokens"], found["env.result_chars"]) == (192, 800)


@pytest.fixture
def preset_run(tmp_path, hotpot_data):
    """Only its settings are needed."""
    (dump := tmp_path / "wiki.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    words = ["env=hotpotqa", f"env.data={hotpot_data}", "preset=search_r1", f"env.corpus={dump}"]
    config = load_config(parse_arguments([*words, "model=tiny", "env.faults.rate=0.2", "env.k=7"]))
    return RunFolder.create(tmp_path / "run", asdict(config)).path


def test_a_preset_and_settings_given_by_hand_carry_over_to_another_environment(preset_run):
    config = evaluation_config(parse_arguments([f"run={preset_run}", "env=musique"]))
    env = config.env
    assert (env.hits, env.max_steps, env.metric, env.search_only, env.k) == (3, 5, "em", True, 7)
    assert (config.preset, env.data, env.faults.rate) == ("search_r1", None, 0.2)
    assert env.corpus.endswith("wiki.jsonl")


def test_what_cannot_carry_over_is_named(preset_run, capsys):
    config = evaluation_config(parse_arguments([f"run={preset_run}", "env=gsm8k", "env.max_steps=9"]))
    assert (config.preset, config.env.max_steps, config.env.faults.rate) == (None, 9, 0.2)
    told = capsys.readouterr().err
    assert all(name in told for name in ("preset=search_r1", "env.hits=3", "env.metric=em"))


def test_a_default_that_was_given_by_hand_carries_over_too(tmp_path):
    for name, words, steps in (("given", ["env.max_steps=6"], 6), ("left", [], 8)):
        config = load_config(parse_arguments(["env=hotpotqa", "model=tiny", *words]))
        run = RunFolder.create(tmp_path / name, asdict(config))
        assert evaluation_config({"run": str(run.path), "env.name": "musique"}).env.max_steps == steps


def test_play_takes_a_runs_environment(tmp_path, hotpot_data, monkeypatch, capsys):
    words = ["env=hotpotqa", f"env.data={hotpot_data}", "env.max_steps=3", "model=tiny"]
    run = RunFolder.create(tmp_path / "run", asdict(load_config(parse_arguments(words))))
    monkeypatch.setattr("builtins.input", lambda *_: "/quit")
    main(["play", f"run={run.path}", "task_id=q0"])
    shown = capsys.readouterr().out
    assert "Glass Harbour" in shown and "used 3 steps" in shown
    assert "does nothing" in refusal(capsys, "play", "train.steps=3")


def test_the_tasks_that_choose_the_best_checkpoint_are_never_reported_on(tmp_path, capsys):
    rows = [f"What is {n} and {n}?,{2 * n}" for n in range(40)]
    (data := tmp_path / "sums.csv").write_text("\n".join(["question,answer", *rows]))
    own = ["env=custom", f"env.data={data}", "env.tools=calculator", "env.max_steps=1", "warmup.episodes=0"]
    train(tmp_path / "run", *own, "train.save_every=1", "train.steps=1")
    run = RunFolder.open(tmp_path / "run")
    ids = {
        name: {line.split('"')[3] for line in (run.path / f"{name}.jsonl").read_text().splitlines()}
        for name in ("episodes", "chosen_tasks", "trained_tasks")
    }
    assert all(ids.values()) and len(set.union(*ids.values())) == sum(map(len, ids.values()))
    assert command("evaluate", tmp_path / "best", f"run={run.path}", "eval.checkpoint=best")["n"] == 4
    (run.path / "chosen_tasks.jsonl").unlink()  # as in a run of format 1, which chose on these
    assert "chose its best" in refusal(capsys, "evaluate", f"run={run.path}", "eval.checkpoint=best")


def test_a_recipe_names_its_environment_and_stays_behind_with_it(tmp_path, capsys):
    config = load_config(parse_arguments(["preset=bfcl_rl", "profile=cpu"]))
    assert (config.env.name, config.algo.name, config.correction.episodes) == ("bfcl", "dr_grpo", 0)
    other = load_config(parse_arguments(["preset=bfcl_rl", "algo=dapo", "model=tiny"]))
    assert (other.algo.name, other.model, other.train.steps) == ("dapo", "tiny", config.train.steps)
    assert "is for env=bfcl" in refusal(capsys, "train", "preset=bfcl_rl", "env=gsm8k")
    run = RunFolder.create(tmp_path / "run", asdict(config))
    moved = evaluation_config({"run": str(run.path), "env.name": "hotpotqa"})
    assert (moved.preset, moved.policy.max_action_tokens) == (None, 192)


@pytest.mark.parametrize(
    ("words", "epochs", "noise"),
    [
        ([], 2, 0.6),
        (["env.tools=5000"], 5, 0.1),
        (["env.k=4"], 5, 0.1),
        (["env.tools=20", "env.k=20"], 2, 0.6),
    ],
)
def test_tiny_has_a_longer_and_cleaner_warm_start_only_where_tools_are_retrieved(words, epochs, noise):
    found = settings("env=toolworld", "model=tiny", "profile=cpu", *words)
    assert (found["warmup.epochs"], found["warmup.noise"]) == (epochs, noise)
