"""What needs none of the other trainers' libraries."""

import importlib
import sys

import pytest

from reflectgym import InputError
from reflectgym.cli.serve import read_arguments, served_env
from reflectgym.envs import make_env
from tests.cli.commands import refusal
from tests.envs.suite_data import write_csv
from tests.integrations.cases import ROOT


@pytest.mark.parametrize(("extra", "library"), [("gem", "gem"), ("skyrl", "skyrl_gym")])
def test_an_adapter_names_the_extra_that_it_lacks(extra, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"reflectgym.integrations.{extra}", raising=False)
    with pytest.raises(InputError, match=rf"pip install .*\[{extra}\]"):
        importlib.import_module(f"reflectgym.integrations.{extra}")


def test_serve_names_the_extra_that_it_lacks(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openenv.core.env_server", None)
    assert "[openenv]" in refusal(capsys, "serve", "env=toolworld")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("serve.prot=1", "Did you mean port?"),
        ("serve.port=70000", "from 0 to 65535"),
        ("serve.max_sessions=0", "at least 1"),
        ("serve.host=", "serve.host= is not valid"),
        ("eval.split=test", "serve.split="),
        ("seed=1", "A client gives it to reset"),
        ("model=tiny", "model= does nothing when serving"),
        ("out=runs/a", "A server makes no run"),
        ("env.tols=5", "Did you mean env.tools?"),
    ],
)
def test_serve_refuses_a_setting_that_is_wrong_or_would_be_ignored(setting, message, capsys):
    assert message in refusal(capsys, "serve", "env=toolworld", setting)


def served(*arguments):
    config, settings = read_arguments(arguments)
    return served_env(config, settings.split)


def test_the_served_environment_has_gymnasiums_defaults(hotpot_data):
    ours, made = served("env=hotpotqa", f"env.data={hotpot_data}"), make_env("hotpotqa", data=hotpot_data)
    assert (ours.split, ours.tasks, ours.rubric.weights) == ("train", made.tasks, made.rubric.weights)
    assert ours.identity(ours.tasks) == {**made.identity(made.tasks), "hold_out": True}


def test_a_single_file_is_not_served_with_its_validation_tasks(tmp_path):
    data = write_csv(tmp_path / "tasks.csv", "question answer", [(f"Is it {n}?", "yes") for n in range(100)])

    def ids(*more):
        env = served("env=custom", f"env.data={data}", f"env.tools={ROOT}/examples/my_tools.py", *more)
        return {task.id for task in env.tasks}

    train, validation = ids(), ids("serve.split=validation")
    assert train and validation and not train & validation
    assert train | validation == ids("env.hold_out=false")
