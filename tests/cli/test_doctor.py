"""`reflectgym doctor`, on a sound machine and on ones with a fault."""

from functools import partialmethod
from importlib import metadata

import pytest
import torch

from reflectgym.cli.main import main
from reflectgym.experiment.doctor import machine, memory, run
from reflectgym.experiment.layers import load_config
from reflectgym.inference.engines import continuous
from reflectgym.inference.engines.builtin import BuiltinEngine
from reflectgym.inference.merging import merged_copy
from tests.cli.commands import refusal
from tests.models import random_policy, save_random_model


@pytest.fixture
def doctor(tmp_path, capsys):
    model = save_random_model(tmp_path / "model")

    def examine(*settings):
        """(the exit status, the last line on each topic)."""
        status = 0
        try:
            main(["doctor", f"model={model}", "profile=cpu", "env.tools=5", *settings])
        except SystemExit as stopped:
            status = stopped.code
        return status, {line.split()[1]: line for line in capsys.readouterr().out.splitlines()}

    return examine


def test_a_sound_machine_passes_and_nothing_is_written(doctor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, lines = doctor()
    assert list(lines) == ["Versions", "Device", "Precision", "Model", "Engine", "Memory", "Steps", "Gap"]
    assert status == 0 and all(line.startswith("ok") for line in lines.values())
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_model_that_plays_one_episode_twice_passes(doctor, monkeypatch):
    monkeypatch.setattr(BuiltinEngine, "run", partialmethod(with_one_seed, BuiltinEngine.run))
    status, lines = doctor()
    norms = lines["Steps"].removesuffix(".").split("norms of")[1].split(",")
    assert status == 0 and min(map(float, norms)) > 1e-3


def with_one_seed(engine, play, programs, seeds, on_done):
    play(engine, programs, [0] * len(seeds), on_done)


def test_an_engine_with_stale_weights_is_found(doctor, monkeypatch):
    def without_the_lora(model):
        with model.disable_adapter():
            return merged_copy(model)

    monkeypatch.setattr(continuous, "merged_copy", without_the_lora)
    status, lines = doctor("policy.engine=transformers")
    assert status == 1 and lines["Gap"].startswith("problem") and "policy.engine=builtin" in lines["Gap"]


def test_a_library_out_of_range_is_named_with_the_command_that_mends_it(doctor, monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: ["trl<0.1", 'absent-library; extra == "vllm"'])
    status, lines = doctor()
    assert status == 1 and "must be <0.1. In the checkout: pip install" in lines["Versions"]
    assert "absent-library is missing" in doctor("policy.engine=vllm")[1]["Versions"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_a_gpu_that_torch_cannot_use_is_noticed(doctor, monkeypatch):
    monkeypatch.setattr(machine.shutil, "which", lambda _: "nvidia-smi")
    warning, _ = machine.check_device(load_config({"profile": "cpu"}).policy)
    assert warning.level == "warning" and "driver is installed" in warning.text
    status, lines = doctor("policy.device=cuda")
    assert status == 1 and "Try profile=cpu" in lines["Stopped"]


def test_too_little_memory_is_met_with_the_settings_that_save_it(doctor, monkeypatch):
    monkeypatch.setattr(run, "total_memory", lambda _: memory.LIBRARIES_BYTES + 10**6)
    status, lines = doctor()
    assert status == 1 and "Try train.gradient_checkpointing=true, or a lower" in lines["Memory"]


def test_the_estimate_on_a_worked_example():
    needed = memory.Estimate(lasting=100, sampling=(200, 1), updating=(20, 10))
    assert (needed.at(10), needed.at(30)) == pytest.approx((100 + 1.15 * 210, 100 + 1.15 * 320))
    assert (needed.longest_within(100 + 1.15 * 325), needed.longest_within(200)) == (30, 0)


def test_the_estimate_follows_the_micro_batch():
    def each_token(**given):
        config = load_config({"profile": "cpu", "warmup.episodes": "0", **given})
        return memory.estimate(random_policy(), config, most_steps=1, total=0).updating[1]

    assert each_token(**{"train.micro_batch": "4"}) == 4 * each_token(**{"train.micro_batch": "1"})
    # Each of two layers keeps at least its input, its queries, its attention and two wide tensors.
    assert each_token(**{"train.micro_batch": "1"}) > 2 * 5 * 32 * 4


def test_other_methods_are_refused(capsys):
    assert "algo=retriever is not" in refusal(capsys, "doctor", "algo=retriever")


def test_a_share_that_is_too_small_for_vllm_is_found():
    policy = random_policy(engine="vllm")
    assert memory.check_vllms_share(policy, total=4 * 10**9) is None
    assert "train.vllm_memory=0.51 or more" in memory.check_vllms_share(policy, total=2 * 10**9).remedy
