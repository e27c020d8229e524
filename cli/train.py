"""`reflectgym train`."""

from collections.abc import Sequence
from typing import Any

from reflectgym.cli.building import (
    build_env,
    build_local_policy,
    build_retrieval_data,
    check_can_start,
    start_run,
)
from reflectgym.cli.config import Config, load_config, parse_arguments
from reflectgym.cli.jobs import refuse_unread
from reflectgym.cli.tables import print_results
from reflectgym.envs.data import question_key
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluate import Exam
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.policies.settings import TINY
from reflectgym.progress import note


def run(arguments: Sequence[str]) -> None:
    given = parse_arguments(arguments)
    config = load_config(given)
    retrieves = config.algo.name == "retriever"
    refuse_unread("training a retriever" if retrieves else "training a policy", config, given)
    check_can_start(config, needs_model=not retrieves)
    if hasattr(config.env, "hold_out"):
        config.env.hold_out = True
    folder, results = _train_retriever(config) if retrieves else _train_policy(config)
    folder.write_results(results)
    print_results(results, folder)


def _train_policy(config: Config) -> tuple[RunFolder, dict[str, Any]]:
    if config.policy.device.partition(":")[2] not in ("", "0"):
        raise InputError("Training takes the first visible GPU. Choose another with CUDA_VISIBLE_DEVICES.")
    env = build_env(config, "train")
    exam = Exam(env, config.eval, trained_keys={question_key(task) for task in env.tasks})
    policy = build_local_policy(config, env)

    from reflectgym.policies.models import add_lora
    from reflectgym.trainers.policy_run import PolicyRun

    job = PolicyRun(policy, env, exam, config.warmup, config.train, config.algo, config.seed)
    base_weights = dict(policy.model.state_dict())
    add_lora(policy, config.lora, config.seed)
    note(
        f"Profile {config.profile}: {config.model} in {config.policy.dtype} on {env.name}, "
        f"with {len(job.shown)} demonstrations and {config.train.steps} steps of {config.algo.name.upper()}."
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
    results["protocol"].update(model=config.model, profile=config.profile)
    return tracker.run, results


def _train_retriever(config: Config) -> tuple[RunFolder, dict[str, Any]]:
    from reflectgym.trainers.retriever import check_training, train_retriever

    data = build_retrieval_data(config)
    check_training(data, config.algo, config.model)
    with start_run(config, "retriever") as tracker:
        return tracker.run, train_retriever(
            data, config.algo, config.model, config.seed, tracker.run, tracker
        )
