"""An algorithm's name labels its results, so it must be its own."""

from dataclasses import dataclass, replace

import pytest

from reflectgym import InputError
from reflectgym.algorithms import ALGORITHMS, DAPO, GRPO


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (GRPO, "dapo", r"GRPO is not dapo\. Use DAPO\(\)"),
        (DAPO, "grpo", r"DAPO is not grpo\. Use GRPO\(\)"),
        (GRPO, "ours", "Label the run with name="),
    ],
)
def test_a_class_refuses_another_name(kind, name, message):
    with pytest.raises(InputError, match=message):
        kind(name=name)


def test_each_class_takes_its_own_name_and_a_subclass_may_declare_one():
    @dataclass
    class Mine(DAPO):
        name: str = "mine"

    for name, kind in {**ALGORITHMS, "mine": Mine}.items():
        assert replace(kind(name=name), epsilon=0.1).name == name
