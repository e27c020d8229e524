"""Running the commands in this process, at a size that takes a second or two."""

import json

import pytest

from reflectgym.cli.main import main

QUICK = [
    "model=tiny",
    "profile=cpu",
    "warmup.episodes=16",
    "warmup.batch_size=4",
    "warmup.cache=false",
    "train.steps=2",
    "train.tasks_per_step=2",
    "train.group_size=4",
    "policy.max_action_tokens=12",
    "eval.limit=4",
    "eval.untrained=false",
]


def train(out, *settings):
    return command("train", out, *QUICK, *settings)


def command(name, out, *settings):
    main([name, "wandb.mode=disabled", f"out={out}", *settings])
    return json.loads((out / "results.json").read_text())


def refusal(capsys, *arguments):
    """The one message with which a command ends."""
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, arguments)])
    assert stopped.value.code == 2
    last = capsys.readouterr().err.strip().splitlines()[-1]
    assert last.startswith("Error: ")
    return last
