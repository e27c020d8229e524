"""All the checks, in the order in which each needs the one before."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from reflectgym.algorithms import GRPO
from reflectgym.errors import InputError, ReflectGymError
from reflectgym.experiment.builders import build_env, build_local_model
from reflectgym.experiment.config import Config
from reflectgym.experiment.doctor.findings import Finding
from reflectgym.experiment.doctor.machine import check_device, check_precision, check_versions, total_memory
from reflectgym.experiment.evaluating import source_run
from reflectgym.experiment.launch import check_engine, require_one_process
from reflectgym.policies.local import LocalPolicy

TRIAL_ACTIONS = 2  # in an episode, so that a cache is carried over a turn


def examine(config: Config) -> Iterator[Finding]:
    """Check the machine against a training's settings. It stops at a problem that the rest depends on."""
    require_one_process("doctor")
    if not isinstance(config.algo, GRPO):
        raise InputError(
            f"doctor tries RL on one policy, which algo={config.algo.name} is not. Leave it out."
        )
    versions = list(check_versions(config.policy.engine))
    yield from versions
    if any(finding.level == "problem" for finding in versions):
        return
    try:
        yield from check_device(config.policy)
        yield from check_precision(config.policy)
        yield from _with_the_model(config)
    except ReflectGymError as error:
        yield Finding("Stopped", str(error).removesuffix("."), "problem")
    except torch.OutOfMemoryError:
        remedy = "Free the device, or try a smaller model."
        yield Finding("Memory", "even a short trial ran out of it", "problem", remedy)


def _with_the_model(config: Config) -> Iterator[Finding]:
    from reflectgym.experiment.doctor.memory import check_memory, check_vllms_share, estimate
    from reflectgym.experiment.doctor.trial import check_steps
    from reflectgym.trainers.policy import trainable

    check_engine(config, has_roles=False)
    env = build_env(config, "train")
    policy = build_local_model(config, env, source_run(config.run))
    policy.model = trainable(policy.model, config.lora, config.seed)
    yield Finding("Model", f"{config.model}, with {policy.model.num_parameters() / 1e6:,.0f}M parameters")
    yield _engine(policy)
    session, total = env.begin(env.tasks[0]), total_memory(policy.model.device)
    prompt = len(policy.chat.opening(session.episode.prompt))
    session.close()
    yield check_memory(policy, config, estimate(policy, config, env.most_steps, total), prompt, total)
    if too_small := check_vllms_share(policy, total):
        yield too_small
        return
    short = replace(config, env=replace(config.env, max_steps=TRIAL_ACTIONS))
    yield from check_steps(policy, build_env(short, "train"), config)


def _engine(policy: LocalPolicy) -> Finding:
    from reflectgym.inference.engines import continuous, varlen

    name, model = policy.engine.name, policy.model
    if name == "builtin" and model.device.type == "cuda":
        remedy = (
            "With bfloat16, policy.engine=transformers or vllm should be faster where it suits the model."
        )
        return Finding("Engine", "builtin, which is tuned for a CPU", "warning", remedy)
    if name != "transformers":
        return Finding("Engine", name)
    if not varlen.has_flash_kernel(model):
        text = "transformers, with no flash attention and no CUDA graphs"
        return Finding("Engine", text, "warning", "policy.engine=builtin is faster here.")
    package = continuous.flash_package()
    text = f"transformers, with {package or 'the flash attention of torch'} and CUDA graphs"
    remedy = "Each pass copies the cache. The flash-attn package, or vLLM, would read it in place."
    return Finding("Engine", text) if package else Finding("Engine", text, "warning", remedy)
