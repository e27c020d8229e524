"""A run that is killed, stopped or out of disk goes on to the same end."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
from itertools import count

import pytest
import wandb
from safetensors.torch import load

from reflectgym.cli import stopping
from reflectgym.cli.main import main
from reflectgym.envs.toolworld import ToolWorld
from reflectgym.io.files import read_records
from reflectgym.policies.scripted import OraclePolicy
from reflectgym.storage import tracking
from reflectgym.storage.run_folder import RunFolder
from reflectgym.trainers import snapshots
from reflectgym.trainers.rl.hooks import unpacked
from tests.cli.commands import QUICK, command, refusal
from tests.helpers import write_hotpot
from tests.retrievers.tiny import save_tiny_encoder

LONGER = [
    *QUICK,
    *("warmup.episodes=6", "warmup.epochs=2", "lora.dropout=0.1", "train.steps=3", "train.save_every=2"),
    *("train.validation_tasks=2", "algo.beta=0.1", "policy.temperature=1", "env.tools=5", "env.max_steps=3"),
    *(
        "correction.episodes=4",
        "correction.batch_size=1",
        "env.train_tasks=12",
        "rewards.mine.function=tests.helpers:uneven_reward",
    ),
]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["reflectgym.trainers.policy", "reflectgym.trainers.retriever.loop"])


def in_a_process(function, *arguments):
    process = PROCESSES.Process(target=function, args=(dict(os.environ), *arguments))
    process.start()
    process.join(200)
    process.kill()
    return process.exitcode


def resume(variables, out, arguments):
    os.environ.update(variables)
    snapshots.SAVING_SHARE = float("inf")
    main([*arguments, "wandb.mode=disabled", f"out={out}", "resume=true"])


def killed_at(variables, out, arguments, writes, after=None):
    """SIGKILL comes just before so many writes or renamings in the run folder, once it has `after`."""
    made = count(1)

    def watch(event, details):
        writing = event == "os.rename" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        writing = writing and (after is None or (out / after).exists())
        if writing and str(details[0]).startswith(str(out)) and next(made) == writes:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    resume(variables, out, arguments)


def with_small_files(variables, out, arguments, most_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    resume(variables, out, arguments)


def outcome(run):
    """All that a run leaves, less its times and its own name."""
    weights = {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*.safetensors")}
    if "rl_state.safetensors" in weights:
        # Equal states may be packed in different bytes, so their values are compared.
        tensors = load(weights["rl_state.safetensors"])
        state = unpacked(tensors.pop("state/").numpy().tobytes())
        weights["rl_state.safetensors"] = state, {name: value.tolist() for name, value in tensors.items()}
    lines = [{**line, "seconds": None} for line in read_records(run / "metrics.jsonl")]
    episodes = {path.name: path.read_text() for path in run.glob("episodes*.jsonl")}
    results = json.loads((run / "results.json").read_text())
    return weights, lines, episodes, results["metrics"], results.get("cut_actions")


def kill_until_finished(out, arguments, more_writes):
    """Returns the number of kills."""
    kills = 0
    while status := in_a_process(killed_at, out, arguments, 2 + more_writes * kills):
        kills += 1
        assert status == -signal.SIGKILL
        if (out / "results.json").exists():
            continue  # no line was being written
        for log in [*out.glob("metrics.jsonl"), *out.glob("resume/*.jsonl")]:
            with log.open("a") as file:
                file.write('{"a line that was cut sh')
    return kills


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    command("train", run, *LONGER, "algo=dapo")
    return outcome(run)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_one_that_never_was(tmp_path, whole):
    assert kill_until_finished(tmp_path / "run", ["train", *LONGER, "algo=dapo"], 3) >= 6
    assert {line["phase"] for line in whole[1]} == {
        "warm_start",
        "correction_play",
        "correction",
        "rl",
        "validation",
        "eval",
    }
    assert outcome(tmp_path / "run") == whole


@pytest.mark.slow
def test_a_killed_retriever_ends_as_one_that_never_was(tmp_path):
    arguments = ["algo=retriever", f"model={save_tiny_encoder(tmp_path / 'encoder')}", "env.tools=20"]
    arguments += [
        "env.train_tasks=40",
        "algo.min_steps=30",
        "algo.batch_size=16",
        "algo.codes=4",
        "algo.generative_weight=0.1",
        "profile=cpu",
    ]
    command("train", tmp_path / "whole", *arguments)
    status = in_a_process(
        killed_at, tmp_path / "run", ["train", *arguments], 3, "resume/retriever.safetensors"
    )
    assert status == -signal.SIGKILL
    assert (tmp_path / "run/resume/retriever.safetensors").exists()
    command("train", tmp_path / "run", *arguments, "resume=true")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_full_disk_is_named_and_costs_no_finished_work(tmp_path, whole, capfd):
    arguments = ["train", *LONGER, "algo=dapo"]
    status = in_a_process(killed_at, tmp_path / "run", arguments, 2, "resume/warm_start.safetensors")
    assert status == -signal.SIGKILL
    saved = (tmp_path / "run/resume/warm_start.safetensors").read_bytes()
    assert in_a_process(with_small_files, tmp_path / "run", arguments, len(saved) // 4) == 2
    assert (tmp_path / "run/resume/warm_start.safetensors").read_bytes() == saved
    command("train", tmp_path / "run", *arguments[1:], "resume=true")
    assert outcome(tmp_path / "run") == whole


def test_a_stopped_evaluation_plays_only_what_is_left_and_names_what_changed(tmp_path, monkeypatch, capsys):
    data, played, act = write_hotpot(tmp_path / "data"), [], OraclePolicy.act
    arguments = ["policy=oracle", "profile=cpu", "env=hotpotqa", f"env.data={data}", "resume=true"]

    def act_until_stopped(self, session, generator):
        played.extend([session.episode.task.id] * (not session.episode.steps))
        if played == ["q0", "q1", "q2"]:
            signal.raise_signal(signal.SIGTERM)
        return act(self, session, generator)

    monkeypatch.setattr(OraclePolicy, "act", act_until_stopped)
    with pytest.raises(SystemExit, match="130"):
        command("evaluate", tmp_path / "run", *arguments)
    assert "out=" + str(tmp_path / "run") in capsys.readouterr().err
    again = ["evaluate", *arguments, "out=run", "wandb.mode=disabled"]
    assert "started with seed=0, not 1" in refusal(capsys, *again, "seed=1")
    assert "command=evaluate, not train" in refusal(capsys, "train", *again[2:])
    with RunFolder.open(tmp_path / "run").locked():
        assert "Another process is running" in refusal(capsys, *again)
    dev = data / "hotpot_dev_distractor_v1.json"
    dev.write_text((original := dev.read_text()).replace('"question": "', '"question": "So '))
    assert "data or tools have changed" in refusal(capsys, *again)
    dev.write_text(original)
    assert command("evaluate", tmp_path / "run", *arguments)["n"] == 3
    assert played == ["q0", "q1", "q2", "q2"] and not (tmp_path / "run/resume").exists()


def stopped_while_a_tool_hangs(variables, out):
    def hang(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    ToolWorld.step, stopping.GRACE_SECONDS = hang, 0.1
    resume(variables, out, ["evaluate", "model=tiny", "profile=cpu", "eval.limit=1"])


def test_a_stop_does_not_wait_for_a_tool_that_hangs(tmp_path):
    assert in_a_process(stopped_while_a_tool_hangs, tmp_path / "run") == 130


def test_a_run_outlives_wandb(monkeypatch, tmp_path, capsys):
    init = wandb.init

    def fail(*_, **__):
        raise wandb.errors.CommError("down")

    def offline_only(mode, **options):
        run = init(mode="offline", **options) if mode == "offline" else fail()
        monkeypatch.setattr(run, "log", fail)
        return run

    monkeypatch.setattr(tracking, "wandb_mode", lambda _: "online")
    monkeypatch.setattr(wandb, "init", offline_only)
    main(["evaluate", "policy=oracle", "profile=cpu", "eval.limit=2", "out=run"])
    wandb.finish()
    said = capsys.readouterr().err
    assert "logs offline" in said and "W&B failed" in said
    assert RunFolder.open(tmp_path / "run").results()["n"] == 2
