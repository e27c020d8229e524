"""The Python API gives the command line's runs, takes objects for paths, and leaves the process alone."""

import asyncio
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import reflectgym
from reflectgym import Call, InputError, Need, Task
from reflectgym.algorithms import DAPO
from reflectgym.envs import ToolEnv, make_env
from reflectgym.tools.documents import tool_from_function
from tests.cli.commands import train

STORED = Path(__file__).parents[1] / "stored/format-1"
QUICK = {
    "model": "tiny",
    "profile": "cpu",
    "warmup": {"episodes": 16, "batch_size": 4, "cache": False},
    "train": {"steps": 2, "tasks_per_step": 2, "group_size": 4},
    "policy": {"max_action_tokens": 12},
    "eval": {"limit": 4, "untrained": False},
    "wandb": {"mode": "disabled"},
}
ORACLE = {"policy": "oracle", "profile": "cpu", "wandb": {"mode": "disabled"}}
ROWS = [{"question": f"Double {n}.", "answer": 2 * n, "calls": [Call("double", {"n": n})]} for n in range(20)]


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def weights(run):
    return (Path(run) / "adapter/adapter_model.safetensors").read_bytes()


def by_length(episode):
    return sum(len(step.action.text) for step in episode.steps) % 7 / 7


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def process_state():
    import transformers
    from accelerate.state import AcceleratorState, PartialState

    return {
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "environment": dict(os.environ),
        "paths": (list(sys.path), os.getcwd()),
        "warnings": list(warnings.filters),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "hooks": (sys.excepthook, sys.stdout, sys.stderr),
        "logging": (logging.root.level, list(logging.root.handlers), transformers.logging.get_verbosity()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "accelerate": (dict(PartialState._shared_state), dict(AcceleratorState._shared_state)),
    }


def test_python_and_the_command_line_train_the_same_adapter_twice_in_one_process(tmp_path):
    reward = "tests.helpers:length_reward"
    train(tmp_path / "typed", "algo=dapo", "algo.beta=0.01", f"rewards.length.function={reward}")
    train(tmp_path / "other", "algo=grpo", f"rewards.length.function={reward}")
    rewards, before = {"length": {"function": reward}}, process_state()

    async def in_a_notebook():
        return reflectgym.train(**QUICK, algo=DAPO(beta=0.01), rewards=rewards, out=tmp_path / "second")

    first = reflectgym.train(**QUICK, algo={"name": "dapo", "beta": 0.01}, rewards=rewards, out="first")
    assert process_state() == before
    second = asyncio.run(in_a_notebook())
    assert weights(first) == weights(second) == weights("typed") != weights("other")
    assert first.results == reflectgym.load_run("typed").results
    assert (first.path, first.config["algo"]["loss"]) == (tmp_path / "first", "token_mean")
    assert first.metrics["success"] == np.mean([one.metrics["success"] for one in first.episodes()])
    assert len(first.episodes("warm_start")) == 4 and "success=" in repr(first)


def test_rows_and_functions_give_the_run_of_their_files(tmp_path):
    calls = '"[{{""name"": ""double"", ""arguments"": {{""n"": {}}}}}]"'
    lines = [f"Double {n}.,{2 * n},{calls.format(n)}" for n in range(20)]
    Path("rows.csv").write_text("\n".join(["question,answer,calls", *lines]))
    Path("mine.py").write_text('def double(n: int) -> int:\n    "Double a number."\n    return 2 * n')
    train(tmp_path / "typed", "env=custom", "env.data=rows.csv", "env.tools=mine.py")
    run = reflectgym.train(**QUICK, env={"name": "custom", "data": ROWS, "tools": [double]}, out="given")
    assert weights(run) == weights("typed")
    # The run keeps the rows, so it opens without the cache and from another folder.
    shutil.rmtree(Path(os.environ["REFLECTGYM_CACHE"], "given"))
    shutil.move("given", "moved")
    again = reflectgym.evaluate(run="moved", out="again")
    assert again.episodes() == reflectgym.load_run("moved").episodes()


def test_a_data_frame_splits_and_a_corpus_of_texts():
    import pandas

    frame = pandas.DataFrame({"question": ["Which shelf?", "Which bin?"], "answer": ["007", "1.10"]})
    splits = {"train": [{"question": "Which box?", "answer": "3"}], "test": frame}
    env = {"name": "custom", "data": splits, "corpus": ["Shelf 007 holds nuts.", "Bin 1.10 is empty."]}
    run = reflectgym.evaluate(**ORACLE, env=env)
    assert [one.answer for one in run.episodes()] == ["007", "1.10"]
    assert run.results["protocol"]["split"] == "test"


class Doubling(ToolEnv):
    def __init__(self, numbers, **settings):
        self.numbers = numbers
        super().__init__(**settings)

    def shared_tools(self):
        return [tool_from_function(double)]

    def load_tasks(self, split):
        return [
            Task(f"{n}", f"Double {n}.", (f"{2 * n}",), (Need(Call("double", {"n": n})),))
            for n in self.numbers
        ]


def test_an_instance_of_an_environment_brings_its_settings_and_stays_as_it_is():
    env = Doubling([3, 4, 5], max_steps=3, rewards={"length": {"function": by_length, "weight": 0.01}})
    run = reflectgym.evaluate(**ORACLE, env=env, **{"env.reflection": "off"})
    protocol = run.results["protocol"]
    assert (run.results["n"], protocol["max_steps"], protocol["reflection"]) == (3, 3, "off")
    assert protocol["reward_weights"]["length"] == 0.01 and env.settings.reflection == "step"
    other = reflectgym.evaluate(**ORACLE, env=make_env("toolworld", tools=5, hops=[1]), eval={"limit": 2})
    assert (other.config["env"]["name"], other.config["env"]["tools"]) == ("toolworld", 5)


def test_a_changed_object_is_noticed_and_its_source_is_kept():
    def scoring(value):
        def constant(episode):
            return value

        return {**ORACLE, "rewards": {"mine": constant}, "eval": {"limit": 1}, "out": "run", "resume": True}

    run = reflectgym.evaluate(**scoring(0.5))
    assert run.results["rewards"]["mine"] == pytest.approx(0.05)
    assert "def constant(episode)" in next((run.path / "code").iterdir()).read_text()
    assert reflectgym.evaluate(**scoring(0.5)).results == run.results
    with pytest.raises(InputError, match=r"rewards\.mine\.function"):
        reflectgym.evaluate(**scoring(0.25))


def test_an_edited_file_is_read_afresh_in_the_same_process():
    for value in (1, 0):
        Path("mine.py").write_text(f"def score(episode):\n    return {value}")
        run = reflectgym.evaluate(
            **ORACLE, rewards={"mine": {"function": "mine.py:score"}}, eval={"limit": 1}
        )
        assert run.results["rewards"]["mine"] == 0.1 * value


def test_an_object_with_no_name_must_be_given_again_but_its_run_still_has_it():
    def above_zero(group):
        return [[1.0] * len(episode.steps) for episode in group]

    def triple(n: int) -> int:
        """Triple a number."""
        return 3 * n

    env = {"name": "custom", "data": ROWS, "tools": [double, triple]}
    run = reflectgym.train(**QUICK, env=env, algo={"estimator": above_zero})
    assert "triple(" in run.ask("Triple 4.").prompt
    assert reflectgym.evaluate(run=run).metrics == run.metrics
    with pytest.raises(InputError, match=r"triple.*Give that setting again"):
        reflectgym.load_run(run.path).ask("Triple 4.")
    assert "triple(" in reflectgym.load_run(run.path, env={"tools": [double, triple]}).ask("Triple 4.").prompt


def test_a_model_in_memory_is_scored_as_its_folder_is():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = STORED / "base_model"
    pair = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    common = {key: QUICK[key] for key in ("profile", "policy", "wandb")} | {"eval": {"limit": 2}}
    given, named = (reflectgym.evaluate(model=model, **common) for model in (pair, folder))
    assert given.episodes() == named.episodes() and list(given.path.glob("given/*/*/model.safetensors"))


def test_a_stored_run_answers_a_question(capsys):
    from reflectgym.cli.main import main

    run = reflectgym.load_run(STORED)
    solved = next(episode for episode in run.episodes() if episode.metrics["success"])
    episode = run.ask(solved.task.question)
    assert [step.action.text for step in episode.steps] == [step.action.text for step in solved.steps]
    assert episode.answer == solved.task.answers[0] and "success" not in episode.metrics
    main(["ask", str(STORED), solved.task.question])
    shown = capsys.readouterr()
    assert shown.out == f"{episode.answer}\n" and "<tool_call>" in shown.err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"step": 2}}, "Did you mean train.steps"),
        ({"train": 2}, "train is a group of settings"),
        ({"train": {"steps": 2.5}}, "train.steps=2.5"),
        ({"algo": object()}, "algo must be"),
        ({"env": 3}, "env=3 is not one of"),
        ({"env": {"name": "custom", "data": []}}, "env.data has no rows"),
        ({"env": {"name": "custom", "data": [("q", "a")]}}, "Row 1 of env.data"),
        ({"env": {"name": "custom", "data": [{"question": object()}]}}, "Row 1 of env.data"),
        ({"model": object()}, "model must be"),
        ({"rewards": {"mine": 0.5}}, "rewards.mine is a group"),
    ],
)
def test_bad_settings_raise_and_write_nothing(settings, message):
    with pytest.raises(InputError, match=message):
        reflectgym.train(**{**QUICK, **settings})
    assert not Path("runs").exists()


NOTEBOOK = """
import reflectgym, sys
FACTOR = int(sys.argv[1])
def scale(n: int) -> int:
    "Scale a number."
    return FACTOR * n
rows = [{"question": "Scale 2.", "answer": "4", "calls": [{"name": "scale", "arguments": {"n": 2}}]}]
env = {"name": "custom", "data": rows, "tools": [scale]}
place = {"out": "run", "resume": True, "wandb": {"mode": "disabled"}}
run = reflectgym.evaluate(env=env, policy="oracle", profile="cpu", **place)
print(run.config["env"]["tools"], run.episodes()[0].results[0].text, "torch" in sys.modules)
"""


def test_a_notebooks_function_is_known_again_in_a_new_kernel_unless_what_it_reads_has_changed():
    runs = [
        subprocess.run([sys.executable, "-c", NOTEBOOK, n], capture_output=True, text=True) for n in "223"
    ]
    assert [one.stdout for one in runs] == ["['__main__:scale'] 4 False\n"] * 2 + [""]
    assert "has changed" in runs[2].stderr


def test_a_run_on_a_class_that_is_gone_can_be_asked_or_evaluated_elsewhere():
    from reflectgym.envs.toolworld import ToolWorld

    class Local(ToolWorld):
        pass

    env = {"name": Local, "max_steps": 2, "train_tasks": 20}
    run = reflectgym.train(**QUICK, env=env, algo="sft", rewards={"zero": lambda episode: 0.0})
    assert reflectgym.load_run(run.path, env="toolworld").ask("Name the mentor of Wilwick.").steps
    other = reflectgym.evaluate(run=run.path, env="toolworld", rewards={"zero": by_length})
    assert other.results["protocol"]["max_steps"] == 2
