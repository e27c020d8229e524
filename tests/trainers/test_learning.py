"""RL itself learns: the tiny model, the real trainer, and a control in which rewards say nothing."""

import copy
import random
from dataclasses import replace

from reflectgym.algorithms.advantages import grpo
from reflectgym.algorithms.history import Schedule
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.experiment.builders import build_env, build_local_model
from reflectgym.experiment.layers import load_config
from reflectgym.inference.models import add_lora
from reflectgym.policies.local import LocalPolicy
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.rl.loop import train_rl
from reflectgym.trainers.sft.demonstrations import demonstrations
from reflectgym.trainers.sft.warm_start import warm_start


def test_grpo_gains_from_a_noisy_warm_start_and_nothing_from_shuffled_rewards(tmp_path):
    config = load_config({"model": "tiny", "profile": "cpu", "train.steps": "12", "eval.limit": "400"})
    env = build_env(config, "train")
    evaluator, start = Evaluator(env, config.eval), build_local_model(config, env)
    start.model = add_lora(start.model, config.lora, seed=0)

    def success(policy):
        # Sampled: a greedy score jumps whenever one choice drifts past even odds, rewarded or not.
        sampler = LocalPolicy(policy.model, policy.chat, replace(policy.settings, temperature=1))
        return evaluator.evaluate(sampler, seed=0).results["metrics"]["success"]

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
        algo = replace(config.algo, estimator=estimator)
        train_rl(policy, env, Schedule(env.tasks, seed=0), config.train, algo, 0, tracker(name))
        return success(policy)

    warmup = config.warmup
    shown = demonstrations(env, warmup.episodes, 0, warmup.mistakes, warmup.noise)
    warm_start(start, [one.example(start.chat) for one in shown], warmup, 0, tracker("warm"))
    before, rewarded = success(start), after_rl("rewarded", grpo)
    # Shuffled advantages are a random walk, of about 0.1 either way, whose direction depends on the CPU.
    # The opposite sign walks the other way, while a gain that owes nothing to the rewards would show in both.
    controls = [after_rl(f"shuffled{sign}", shuffled(sign)) for sign in (1, -1)]
    assert 0.3 < before < 0.75
    assert rewarded > max(before, sum(controls) / 2) + 0.2, (before, rewarded, controls)
    assert min(controls) < before + 0.05, (before, controls)
