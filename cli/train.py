"""`reflectgym train`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from reflectgym.cli.building import (
    build_env,
    build_retrieval_data,
    check_can_start,
    finish_run,
    portable,
    resumed_run,
    start_run,
    wrap_up,
)
from reflectgym.cli.config import SYNTHESIS, Config, load_config, parse_arguments
from reflectgym.cli.engines import check_engines
from reflectgym.cli.jobs import refuse_unread
from reflectgym.cli.launch import joined
from reflectgym.cli.memory import collection_paused, return_freed_memory
from reflectgym.cli.models import build_brief, build_helper, build_local_model, example_keys
from reflectgym.envs.data import question_key
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluate import Exam
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.policies.settings import TINY
from reflectgym.progress import note

if TYPE_CHECKING:
    from reflectgym.trainers.policy_run import PolicyRun


def checked_config(given: Mapping[str, str]) -> Config:
    config = load_config(given)
    refuse_unread(_job(config)[0], config, given)
    if hasattr(config.env, "hold_out"):
        config.env.hold_out = True
    return config


def _job(config: Config) -> tuple[str, Callable[[Config], tuple[RunFolder, dict[str, Any]]]]:
    if config.algo.name == "retriever":
        return "training a retriever", _train_retriever
    if config.algo.name in SYNTHESIS:
        return "training on trajectories", _train_on_trajectories
    return "training a policy", _train_policy


def run(arguments: Sequence[str]) -> None:
    config = checked_config(given := parse_arguments(arguments))
    _, train = _job(config)
    if config.policy.device.partition(":")[2] not in ("", "0"):
        raise InputError("Training takes the first visible GPU. Choose another with CUDA_VISIBLE_DEVICES.")
    check_engines(config, trains_one_policy=train is _train_policy)
    check_can_start(config, needs_model=train is not _train_retriever)
    if (folder := resumed_run(config)) and folder.is_finished:
        return wrap_up(folder)
    with joined(config.policy.device):
        folder, results = train(config)
        # An algorithm's name stands for its preset, but not for these.
        results["protocol"]["training"]["given"] = sorted(key for key in given if key.startswith("algo."))
        return finish_run(folder, results)


def _train_on_trajectories(config: Config) -> tuple[RunFolder, dict[str, Any]]:
    brief, env = build_brief(config), build_env(config, "train")
    exam = Exam(env, config.eval, {question_key(task) for task in env.tasks} | example_keys(config, env))
    base = build_local_model(config, env)

    from reflectgym.trainers.autoact.fireact import FireActRun
    from reflectgym.trainers.autoact.run import AutoActRun

    algo, meta_agent = config.algo, getattr(config.algo, "meta_agent", None)
    teacher = build_helper(config, algo.teacher or meta_agent, base)
    if algo.name == "autoact":
        # The team keeps these, and may be evaluated from another folder.
        algo = replace(algo, library=portable(config)["algo"]["library"])
    parts: Any = (base, config.model, teacher, env, exam, brief, algo, config.lora, config.train, config.seed)
    if algo.name == "autoact":
        parts += (build_helper(config, meta_agent, base),)
    job = (AutoActRun if algo.name == "autoact" else FireActRun)(*parts)
    note(
        f"Profile {config.profile}: {config.model} in {config.policy.dtype} on {env.name}, with {algo.name}."
    )
    with start_run(config, f"{env.name}-{algo.name}") as tracker:
        if config.model == TINY:
            base.model.save_pretrained(tracker.run.base_model)
            base.chat.tokenizer.save_pretrained(tracker.run.base_model)
        results = job.train(tracker, config.eval.untrained)
    results["protocol"].update(model=portable(config)["model"], profile=config.profile)
    return tracker.run, results


def prepare_policy_run(config: Config) -> "PolicyRun":
    with collection_paused():
        env = build_env(config, "train")
        return_freed_memory()
        exam = Exam(env, config.eval, trained_keys={question_key(task) for task in env.tasks})
        policy = build_local_model(config, env)

        from reflectgym.trainers.policy_run import PolicyRun

    return PolicyRun(policy, env, exam, config.warmup, config.train, config.algo, config.seed)


def _train_policy(config: Config) -> tuple[RunFolder, dict[str, Any]]:
    job = prepare_policy_run(config)
    policy, env = job.policy, job.env

    from reflectgym.policies.models import add_lora

    base_weights = dict(policy.model.state_dict())
    add_lora(policy, config.lora, config.seed)
    note(
        f"Profile {config.profile}: {config.model} in {config.policy.dtype} on {env.name}, "
        f"with {len(job.shown)} demonstrations and "
        f"{config.train.steps * config.train.episodes_per_step} episodes of {config.algo.name.upper()}."
    )
    with start_run(config, f"{env.name}-{config.algo.name}") as tracker:
        if config.model == TINY:
            # Kept with the run, since a later release may build a different one.
            policy.model.get_base_model().save_pretrained(tracker.run.base_model, state_dict=base_weights)
            policy.chat.tokenizer.save_pretrained(tracker.run.base_model)
            policy.model.peft_config["default"].base_model_name_or_path = str(
                tracker.run.base_model.resolve()
            )
        results = job.train(tracker, config.eval.untrained)
    results["protocol"].update(model=portable(config)["model"], profile=config.profile)
    return tracker.run, results


def _train_retriever(config: Config) -> tuple[RunFolder, dict[str, Any]]:
    from reflectgym.trainers.retriever import check_training, train_retriever

    data = build_retrieval_data(config)
    check_training(data, config.algo, config.model)
    with start_run(config, "retriever") as tracker:
        return tracker.run, train_retriever(
            data, config.algo, config.model, config.seed, tracker.run, tracker
        )
