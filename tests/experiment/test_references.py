"""The code that a run records is the code that it ran."""

import array
import enum
import importlib
import re
import sys
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas
import pytest
import requests

import reflectgym
from reflectgym.envs import make_env
from reflectgym.envs.toolworld import ToolWorld, ToolWorldSettings
from reflectgym.experiment.references import digest_of, reference_to

ORACLE = {"policy": "oracle", "profile": "cpu", "wandb": {"mode": "disabled"}, "eval": {"limit": 1}}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in ("pay", "pay.rates", "pay.rules", "rates_of_mine"):
        sys.modules.pop(name, None)


@dataclass(slots=True)
class Slotted:
    value: int


@pytest.mark.parametrize(
    "make",
    [
        lambda n: re.compile(str(n)),
        lambda n: pandas.Series([n]),
        lambda n: np.array([str(n), None], dtype=object),
        lambda n: array.array("i", [n]),
        lambda n: date(2020, 1, n),
        Decimal,
        Slotted,
    ],
)
def test_a_value_that_a_function_reads_is_part_of_its_digest(make):
    def reading(value):
        client = requests.Session()
        return lambda: (value, client)

    assert digest_of(reading(make(1))) == digest_of(reading(make(1))) != digest_of(reading(make(2)))


def test_named_code_is_read_afresh_and_the_users_own_import_is_left_alone():
    Path("pay").mkdir()
    Path("pay/__init__.py").touch()
    Path("pay/rules.py").write_text("from pay.rates import RATE\ndef score(episode):\n    return RATE")
    Path("pay/rates.py").write_text("RATE = 0.1")
    imported = importlib.import_module("pay.rules")
    for rate in (0.25, 0.75):
        Path("pay/rates.py").write_text(f"RATE = {rate}")
        run = reflectgym.evaluate(**ORACLE, rewards={"pay": {"function": "pay.rules:score"}})
        assert run.results["rewards"]["pay"] == pytest.approx(0.1 * rate)
    assert sys.modules["pay.rules"] is imported and imported.score(None) == 0.1


def test_a_file_stands_for_a_function_only_while_they_agree():
    (file := Path("rates_of_mine.py")).write_text("RATE = 1\ndef rate():\n    return RATE\n")
    module = importlib.import_module("rates_of_mine")

    def through_the_module():
        return module.rate()

    assert reference_to(module.rate) == f"{file.resolve()}:rate"
    before, module.RATE = digest_of(through_the_module), 5
    assert reference_to(module.rate).startswith("unsaved:") and digest_of(through_the_module) != before
    module.RATE = 1
    file.write_text("RATE = 1\ndef rate():\n    return -RATE\n")
    assert reference_to(module.rate).startswith("unsaved:")


class Mood(enum.Enum):
    CALM = "calm"


@dataclass
class RichSettings(ToolWorldSettings):
    folder: Path = Path("notes")
    mood: Mood = Mood.CALM
    tolerance: float = 1
    words: set[str] = field(default_factory=set)


class Rich(ToolWorld):
    Settings = RichSettings


def test_settings_of_any_type_are_saved():
    run = reflectgym.evaluate(**ORACLE, env={"name": Rich, "words": "b,a"})
    assert [run.results["protocol"][key] for key in ("folder", "mood", "words")] == [
        "notes",
        "calm",
        ["a", "b"],
    ]


def test_an_instance_is_scored_on_the_split_that_it_was_given():
    run = reflectgym.evaluate(**ORACLE, env=make_env("toolworld", split="validation"))
    assert run.results["protocol"]["split"] == "validation"


def test_a_default_is_saved_as_it_would_be_if_given():
    left = reflectgym.evaluate(**ORACLE, env=Rich).config
    assert (repr(left["env"]["tolerance"]), repr(left["lora"]["alpha"])) == ("1.0", "32.0")
