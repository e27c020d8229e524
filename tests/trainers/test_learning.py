"""RL itself learns: the tiny model, the real trainer, and a control in which rewards say nothing."""

import copy
import random
from dataclasses import replace

from reflectgym.cli.building import build_env
from reflectgym.cli.config import load_config
from reflectgym.cli.models import build_local_model
from reflectgym.evaluation.evaluate import Exam
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies.demonstrations import demonstrations
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.models import add_lora
from reflectgym.trainers.advantages import grpo
from reflectgym.trainers.reinforcement import reinforce, schedule_tasks
from reflectgym.trainers.warm_start import warm_start


def test_grpo_gains_from_a_noisy_warm_start_and_nothing_from_shuffled_rewards(tmp_path):
    config = load_config({"model": "tiny", "profile": "cpu", "train.steps": "12", "eval.limit": "400"})
    env = build_env(config, "train")
    exam, start = Exam(env, config.eval), build_local_model(config, env)
    add_lora(start, config.lora, seed=0)

    def success(policy):
        # Sampled: a greedy score jumps whenever one choice drifts past even odds, rewarded or not.
        sampler = LocalPolicy(policy.model, policy.chat, replace(policy.settings, temperature=1))
        return exam.sit(sampler, seed=0).results["metrics"]["success"]

    def shuffled(sign):
        shuffler = random.Random(0)

        def estimator(group):
            advantages = shuffler.sample([sign * steps[0] for steps in grpo(group)], len(group))
            return [[value] * len(episode.steps) for value, episode in zip(advantages, group, strict=True)]

        return estimator

    def tracker(name):
        return Tracker(RunFolder.create(tmp_path / name, {}), mode="disabled")

    def after_rl(name, estimator):
        policy = LocalPolicy(copy.deepcopy(start.model), start.chat, start.settings)
        schedule = schedule_tasks(env.tasks, config.train.steps * config.train.tasks_per_step, seed=0)
        reinforce(policy, env, schedule, config.train, config.algo, 0, tracker(name), estimator)
        return success(policy)

    warmup = config.warmup
    shown = demonstrations(env, warmup.episodes, 0, warmup.mistakes, warmup.noise)
    warm_start(start, shown, warmup, 0, tracker("warm"))
    before, rewarded = success(start), after_rl("rewarded", grpo)
    # Shuffled advantages are a random walk, of about 0.1 either way, whose direction depends on the CPU.
    # The opposite sign walks the other way, while a gain that owes nothing to the rewards would show in both.
    controls = [after_rl(f"shuffled{sign}", shuffled(sign)) for sign in (1, -1)]
    assert 0.3 < before < 0.75
    assert rewarded > max(before, sum(controls) / 2) + 0.2, (before, rewarded, controls)
    assert min(controls) < before + 0.05, (before, controls)
