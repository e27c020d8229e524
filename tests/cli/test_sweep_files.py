"""What W&B takes in a sweep file is read here too."""

import math

import pytest
from scipy import stats

from reflectgym import InputError
from reflectgym.experiment.sweeps.files import read_sweep

EXPONENTS = f"min: {math.log(2)}, max: {math.log(500)}"


@pytest.fixture
def read(tmp_path):
    def read(parameters, method="grid", more="", count=None):
        path = tmp_path / "sweep.yaml"
        path.write_text(f"program: train.py\nmethod: {method}\nparameters: {{{parameters}}}\n{more}")
        return read_sweep(path, count)

    return read


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("uniform, min: -1, max: 3", stats.uniform(-1, 4)),
        (f"log_uniform, {EXPONENTS}", stats.loguniform(2, 500)),
        (f"inv_log_uniform, {EXPONENTS}", stats.loguniform(1 / 500, 1 / 2)),
        ("inv_log_uniform_values, min: 2, max: 500", stats.loguniform(2, 500)),
        ("normal", stats.norm()),
        ("log_normal, mu: 1, sigma: 0.5", stats.lognorm(0.5, scale=math.e)),
        ("beta, a: 2, b: 5", stats.beta(2, 5)),
        ("q_uniform, min: 0, max: 40", stats.uniform(0, 40)),
        (f"q_log_uniform, {EXPONENTS}, q: 0.5", stats.loguniform(2, 500)),
        ("q_log_uniform_values, min: 2, max: 500, q: 0.5", stats.loguniform(2, 500)),
        ("q_normal, mu: 50, sigma: 20", stats.norm(50, 20)),
        ("q_log_normal, mu: 4", stats.lognorm(1, scale=math.e**4)),
        ("q_beta, a: 5, b: 2, q: 0.01", stats.beta(5, 2)),
        ("uniform, min: 0.99991, max: 0.99999", stats.uniform(0.99991, 0.00008)),
    ],
)
def test_each_distribution_is_drawn_from(read, spec, expected):
    runs = read(f"x: {{distribution: {spec}}}, seed: {{min: 0, max: 999999999}}", "random", count=600).runs
    assert stats.kstest([float(run["x"]) for run in runs], expected.cdf).statistic < 0.08


def test_a_quantised_value_is_written_as_a_setting_takes_it(read):
    runs = read("x: {distribution: q_log_uniform_values, min: 10, max: 40, q: 10}", "random", count=200).runs
    assert {run["x"] for run in runs} == {"10", "20", "30", "40"}


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ("min: 2, max: 4", "2 3 4"),
        ("distribution: int_uniform, min: -1, max: 0", "-1 0"),
        ("distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1", "0.1 0.2 0.3"),
        ("distribution: categorical, values: [off, step]", "off step"),
    ],
)
def test_a_grid_goes_through_a_range(read, spec, values):
    assert read(f"x: {{{spec}}}").runs == [{"x": value} for value in values.split()]


def test_nested_parameters_and_values_become_dotted_keys(read):
    nested = (
        "train: {parameters: {steps: &few {values: [1]}, group_size: {distribution: constant, value: 4}}}"
    )
    sweep = read(f"{nested}, seed: {{<<: *few}}, env: {{values: [{{faults: {{rate: 0.2}}}}]}}")
    assert sweep.fixed == {"train.group_size": "4"}
    assert sweep.runs == [{"train.steps": "1", "seed": "1", "env.faults.rate": "0.2"}]


@pytest.mark.parametrize("macro", ["args", "args_no_boolean_flags", "args_json_file", "args_override_hydra"])
def test_any_macro_passes_the_parameters(read, monkeypatch, macro):
    monkeypatch.setenv("SWEPT_MODEL", "tiny")
    command = f'command: [python, "${{program}}", "${{{macro}}}", "model=${{envvar:SWEPT_MODEL}}"]'
    sweep = read("seed: {values: [3]}", more=command)
    assert (sweep.command, sweep.fixed, sweep.runs) == ("train", {"model": "tiny"}, [{"seed": "3"}])


def test_what_only_a_server_does_is_said(read, capsys):
    more = "run_cap: 3\nearly_terminate: {type: hyperband, min_iter: 3}"
    assert read("x: {min: 0.0, max: 1}", "bayes", more) == read("x: {min: 0.0, max: 1}", "random", count=3)
    said = capsys.readouterr().err
    assert "drawn at random" in said and "whole budget" in said


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("min: 0.1, max: 0.5", "A grid can't go through x"),
        ("min: 0, max: 1000000000000", "from 1 to 10,000 runs"),
        ("min: 5, max: 1", "above its max"),
        ("distribution: q_uniform, min: 0, max: 1, q: 0", "not above 0"),
        ("distribution: q_unifrom, min: 0, max: 1", "Did you mean q_uniform"),
    ],
)
def test_a_range_that_makes_no_grid_is_refused(read, spec, message):
    with pytest.raises(InputError, match=message):
        read(f"x: {{{spec}}}")
