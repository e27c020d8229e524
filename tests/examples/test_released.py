"""The examples and sweeps of the first release, which users have copied, still run as they are."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file

import reflectgym
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.sweeps.files import read_sweep
from reflectgym.experiment.training import training_config
from tests.cli.commands import QUICK, command

ROOT = Path(__file__).resolve().parents[2]
# The start of each released file's SHA-256. To change an example, first keep a copy of it for these tests.
RELEASED = {
    "examples/fsdp.yaml": "b586137bcde06ff5",
    "examples/my_env.py": "e803ede6b1162dc4",
    "examples/my_estimator.py": "cffe6f63d3ae4169",
    "examples/my_reward.py": "34e436e545a16657",
    "examples/my_tools.py": "2eb8d37b97dcadbe",
    "examples/slurm.sbatch": "53dbd8a5f7162bc2",
    "examples/stock.csv": "080a57865a595feb",
    "sweeps/algorithms.yaml": "5ced4346d9d8bc53",
    "sweeps/hyperparameters.yaml": "8e96a1abd5d4932b",
    "sweeps/rewards.yaml": "a1d0530a1b63d5c3",
}
TOY = [*QUICK, "warmup.episodes=4", "train.steps=1", "env.max_steps=2", "eval.limit=2"]


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def command_in(name):
    """The command that an example's docstring shows, as its program and its settings."""
    line = (ROOT / "examples" / name).read_text().split("python ", 1)[1].splitlines()[0]
    program, *settings = shlex.split(line.removesuffix('"""'))
    assert (ROOT / program).is_file()
    return program.removesuffix(".py"), settings


def test_they_are_the_released_files():
    assert {
        name: hashlib.sha256((ROOT / name).read_bytes()).hexdigest()[:16] for name in RELEASED
    } == RELEASED


@pytest.mark.parametrize("name", ["my_env.py", "my_tools.py"])
def test_the_oracle_solves_an_example(name, tmp_path):
    program, settings = command_in(name)
    metrics = command(program, tmp_path / "run", *settings, "profile=cpu", "eval.limit=4")["metrics"]
    assert metrics["success"] == metrics["needs_met"] == 1


def test_the_reward_and_the_estimator_train_a_policy(tmp_path):
    (program, reward), (same, estimator) = command_in("my_reward.py"), command_in("my_estimator.py")
    assert program == same == "train"
    results = command(program, tmp_path / "run", *TOY, *reward, *estimator)
    assert results["rewards"]["brevity"] > 0 and "rl" in results["stages"]
    assert reflectgym.load_run(tmp_path / "run").config["algo"]["estimator"].endswith(":above_median")


@pytest.mark.parametrize("name", [name for name in RELEASED if name.startswith("sweeps/")])
def test_the_last_run_of_a_sweep_trains(name, tmp_path):
    """Its other values are checked in tests/cli/test_sweep.py."""
    sweep = read_sweep(ROOT / name)
    settings = [f"{key}={value}" for key, value in {**sweep.fixed, **sweep.runs[-1]}.items()]
    results = command(sweep.command, tmp_path / "run", *TOY, *settings)
    metric = yaml.safe_load((ROOT / name).read_text())["metric"]["name"]
    phase, _, key = metric.partition("/")
    logged = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row[key] for row in logged if row["phase"] == phase][-1] == results["metrics"][key]
    assert list(results["stages"]) == ["warm_start", "rl"]


def test_the_slurm_script_launches_a_valid_run(tmp_path):
    """Slurm's two commands are replaced by ones that print a host, and what would be launched."""
    for name, body in {"scontrol": "echo first", "srun": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_NODELIST": "first", "SLURM_NNODES": "2", "SLURM_JOB_ID": "7"}
    launched = subprocess.check_output(
        ["bash", "examples/slurm.sbatch", "profile=cpu"],
        env={**variables, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    config = training_config(parse_arguments(launched.partition(" train.py ")[2].split()))
    assert (config.out, config.resume, config.profile) == ("runs/slurm-7", True, "cpu")


def test_accelerate_reads_the_fsdp_file():
    """It needs GPUs. tests/cli/test_processes.py trains with the same sharding on a CPU."""
    config = load_config_from_file("examples/fsdp.yaml")
    assert (config.distributed_type, config.fsdp_config["fsdp_version"]) == ("FSDP", 2)
