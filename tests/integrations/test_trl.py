"""TRL's own `GRPOTrainer`, on a small random model."""

import json
import os
import sys
from itertools import groupby
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from reflectgym import InputError, ServiceError, Stop, batched
from reflectgym.envs import make_env
from reflectgym.inference import adapters
from reflectgym.inference.tokens import TokenSequence
from reflectgym.integrations.trl import RolloutFunc, episode_return, task_dataset
from tests import vllm_stand_in
from tests.cli.test_processes import launch
from tests.helpers import uneven_reward
from tests.integrations.cases import run_example, snippet
from tests.models import assert_same_gradient, gradient, plain_logprobs, random_policy, save_random_model

SETTINGS = {"tools": 5, "train_tasks": 12, "max_steps": 3, "rewards": {"mine": {"function": uneven_reward}}}
TEMPERATURE = 0.7


def parts():
    """A model as transformers makes it, whose turns are of uneven length, and its tokenizer."""
    policy = random_policy()
    model = policy.model.unload().requires_grad_(True)
    model.set_attn_implementation("sdpa")
    return model, policy.chat.tokenizer


def stock_trainer(folder, env=None, rollouts=None, config=(), **arguments):
    """Its `played` gathers what the rollout function returned."""
    env = env or make_env("toolworld", **SETTINGS)
    rollouts, played = rollouts or RolloutFunc(env), []

    def recording(prompts, trainer):
        played.append(rollouts(prompts, trainer))
        return played[-1]

    model, tokenizer = parts()
    settings = {
        "max_steps": 1,
        "num_generations": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "max_completion_length": 6,
        "temperature": TEMPERATURE,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **dict(config),
    }
    arguments = {"model": model, "train_dataset": task_dataset(env), **arguments}
    trainer = GRPOTrainer(
        args=GRPOConfig(str(folder), **settings),
        processing_class=tokenizer,
        rollout_func=recording,
        reward_funcs=episode_return,
        **arguments,
    )
    trainer.played = played
    return trainer


def rows_of(batch):
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def sequence_of(row):
    written = [len(row["prompt_ids"]) + place for place, kept in enumerate(row["env_mask"]) if kept]
    return TokenSequence(row["prompt_ids"] + row["completion_ids"], written)


def assert_sampled_from(model, batch):
    for row in rows_of(batch):
        sampled = [value for value, kept in zip(row["logprobs"], row["env_mask"], strict=True) if kept]
        expected = plain_logprobs(model, sequence_of(row), TEMPERATURE).tolist()
        assert sampled == pytest.approx(expected, abs=1e-4)


def test_the_ids_masks_and_rewards_are_those_of_gymnasiums_episodes(tmp_path):
    (trainer := stock_trainer(tmp_path, config={"per_device_train_batch_size": 8})).train()
    (batch,), tokenizer = trainer.played, trainer.processing_class
    made, lengths = gym.make("reflectgym/ToolWorld-v0", **SETTINGS), set()
    for row in rows_of(batch):
        turns = [
            [token for token, _ in run]
            for kept, run in groupby(zip(row["completion_ids"], row["env_mask"], strict=True), lambda p: p[1])
            if kept
        ]
        lengths |= set(map(len, turns))
        messages = [made.reset(options={"task_id": row["episodes"].task.id})[0]]
        rewards = []
        for turn in turns:
            action = tokenizer.decode(turn).removesuffix("<|end|>")
            observation, reward, terminated, truncated, _ = made.step(action)
            messages, rewards = [*messages, action, observation], [*rewards, reward]
        assert terminated or truncated
        assert row["episodes"].total_reward == pytest.approx(sum(rewards))
        chat = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(messages[:-1])
        ]
        written = tokenizer.decode(sequence_of(row).ids).removesuffix("<|end|>")
        assert written == tokenizer.apply_chat_template(chat, tokenize=False).rpartition("<|end|>")[0]
    assert min(lengths) < max(lengths) == 6
    assert_sampled_from(parts()[0], batch)
    returns = [episode.total_reward for episode in batch["episodes"]]
    assert trainer.state.log_history[0]["reward"] == pytest.approx(sum(returns) / 8, abs=1e-6)
    assert trainer.state.log_history[0]["success"] == 0


def test_trls_gradient_is_that_of_the_actions_alone(tmp_path):
    found = []

    class Reading(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))

    config = {"loss_type": "grpo", "scale_rewards": "none", "max_grad_norm": 0}
    (trainer := stock_trainer(tmp_path, config=config, callbacks=[Reading()])).train()
    rows, (model, _) = rows_of(trainer.played[0]), parts()
    returns = torch.tensor([row["episodes"].total_reward for row in rows]).view(2, 2)
    for row, advantage in zip(rows, (returns - returns.mean(1, keepdim=True)).flatten(), strict=True):
        (-advantage * plain_logprobs(model, sequence_of(row), TEMPERATURE).mean() / 4).backward()
    assert_same_gradient(gradient(model), found[0])


def test_a_lora_takes_steps_and_is_evaluated_on_another_split(tmp_path):
    env = make_env("toolworld", **SETTINGS)
    held_out = env.with_split("validation")
    trainer = stock_trainer(
        tmp_path,
        env,
        RolloutFunc(env, held_out),
        config={"max_steps": 2, "per_device_eval_batch_size": 2},
        peft_config=LoraConfig(target_modules="all-linear"),
        eval_dataset=task_dataset(held_out).select([3]),
    )
    trainer.train()
    sizes = [row["grad_norm"] for row in trainer.state.log_history[:2]]
    assert min(sizes) > 0 and trainer.model.training
    assert all(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    assert "eval_success" in trainer.evaluate()
    assert [episode.task for episode in trainer.played[-1]["episodes"]] == [held_out.tasks[3]] * 2
    assert_sampled_from(trainer.model, trainer.played[-1])


def test_an_episode_ends_at_max_tokens_and_a_prompt_past_it_is_refused(tmp_path):
    env = make_env("toolworld", **SETTINGS)
    env = env.with_tasks(env.tasks[:1] * 2)
    (first := stock_trainer(tmp_path, env)).train()
    limit = len(first.played[0]["prompt_ids"][0]) + 2
    (trainer := stock_trainer(tmp_path, env, RolloutFunc(env, max_tokens=limit))).train()
    assert max(map(len, trainer.played[0]["completion_ids"])) == 2
    assert {episode.stop for episode in trainer.played[0]["episodes"]} == {Stop.TOKEN_BUDGET}
    with pytest.raises(InputError, match="no room for an action"):
        stock_trainer(tmp_path, env, RolloutFunc(env, max_tokens=limit - 2)).train()


@pytest.mark.parametrize("outages", [1, 3])
def test_a_batched_reward_is_called_once_a_try_and_its_outage_is_never_a_score(
    outages, tmp_path, monkeypatch
):
    monkeypatch.setattr("reflectgym.policies.rollout.RETRY_PAUSES", (0, 0))
    sizes = []

    @batched
    def judge(episodes):
        sizes.append(len(episodes))
        return [ConnectionError("down") if len(sizes) <= outages else 1, *[1] * (len(episodes) - 1)]

    env = make_env("toolworld", **{**SETTINGS, "rewards": {"judge": {"function": judge}}})
    trainer = stock_trainer(tmp_path, env)
    if outages == 3:
        with pytest.raises(ServiceError, match="1 of 4 episodes failed on every try"):
            trainer.train()
        assert (sizes, trainer.state.global_step) == ([4, 1, 1], 0)
    else:
        trainer.train()
        assert sizes == [4, 1]
        assert [one.steps[-1].rewards["judge"] for one in trainer.played[0]["episodes"]] == [0.1] * 4


def test_rows_of_another_data_set_are_refused(tmp_path):
    other = task_dataset(make_env("toolworld", split="validation", **SETTINGS))
    for rows in (other, Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hi."}]] * 2})):
        with pytest.raises(InputError, match=r"task_dataset\(env\)"):
            stock_trainer(tmp_path, train_dataset=rows).train()


def test_it_samples_through_the_trainers_vllm(tmp_path, monkeypatch):
    folder = save_random_model(tmp_path / "model")
    vllm_stand_in.install(monkeypatch, folder)
    config = {"use_vllm": True, "vllm_mode": "server", "max_steps": 2}
    config["generation_kwargs"] = {"ignore_eos": True}  # the stand-in insists on it
    monkeypatch.setattr(adapters, "whole_weights", None)  # A model may fit only while it is sharded.
    with mock.patch.dict(os.environ):
        (trainer := stock_trainer(tmp_path, config=config, model=str(folder))).train()
    assert_sampled_from(AutoModelForCausalLM.from_pretrained(folder), trainer.played[0])
    assert max(row["sampling/sampling_logp_difference/max"] for row in trainer.state.log_history[:2]) < 1e-4


@pytest.mark.slow
def test_two_processes_each_get_the_episodes_of_their_own_prompts(tmp_path):
    launch(["-m", "tests.integrations.test_trl"], str(tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert all(one["prompts"] == one["played"] for one in (first, second))
    assert first["prompts"] != second["prompts"] and first["weight"] == second["weight"]


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_example("trl_grpo.py", monkeypatch, save_random_model(tmp_path / "model"))
    assert capsys.readouterr().out.count("'success'") == 2


def test_the_snippet_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"max_steps": 1, "max_completion_length": 4, "use_cpu": True, "bf16": False}
    monkeypatch.setattr("trl.GRPOConfig", lambda **settings: GRPOConfig(**settings | small))
    text = snippet("GRPOTrainer").replace("Qwen/Qwen3-0.6B", str(save_random_model(tmp_path / "model")))
    exec(text, names := {})
    assert names["trainer"].state.global_step == 1


def one_of_two_processes(folder):
    env, record = make_env("toolworld", **SETTINGS), {}

    def rollouts(prompts, trainer):
        batch = RolloutFunc(env)(prompts, trainer)
        assert_sampled_from(parts()[0], batch)
        record["prompts"] = [prompt.rpartition("/")[2] for prompt in prompts]
        record["played"] = [episode.task.id for episode in batch["episodes"]]
        return batch

    # Three groups of two, so that the middle one is split.
    (trainer := stock_trainer(folder, env, rollouts, {"per_device_train_batch_size": 3})).train()
    record["weight"] = trainer.model.lm_head.weight.sum().item()
    (folder / f"{trainer.accelerator.process_index}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    one_of_two_processes(Path(sys.argv[-1]))
