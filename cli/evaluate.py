"""`reflectgym evaluate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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
from reflectgym.cli.config import Config, load_config, parse_arguments
from reflectgym.cli.jobs import refuse_unread
from reflectgym.cli.launch import joined, require_one_process
from reflectgym.cli.models import build_policy, example_keys
from reflectgym.cli.saved import saved_settings
from reflectgym.envs import ToolEnv
from reflectgym.envs.data import question_key
from reflectgym.evaluation.evaluate import Exam
from reflectgym.evaluation.retrieval import evaluate_retrieval
from reflectgym.evaluation.retrieval_data import HELD_OUT
from reflectgym.evaluation.run_folder import BEST, RunFolder
from reflectgym.policies.settings import SCRIPTED
from reflectgym.progress import note, warn

_SAME_DATA = ("env.faults.", "env.reflection", "env.context", "env.max_steps")  # settings that leave it alone


def checked_config(given: Mapping[str, str]) -> Config:
    given = dict(given)
    if "endpoint.url" in given and "model" in given and "endpoint.model" not in given:
        given["endpoint.model"] = given.pop("model")
    source = RunFolder.open(Path(given["run"]).expanduser()) if "run" in given else None
    config = load_config(given, saved_settings(source, given) if source else {"eval": {"limit": None}})
    config.command = "evaluate"
    refuse_unread(
        "evaluating a retriever" if config.task == "retrieval" else "evaluating a policy", config, given
    )
    return config


def run(arguments: Sequence[str]) -> None:
    config = checked_config(given := parse_arguments(arguments))
    source = RunFolder.open(Path(config.run).expanduser()) if config.run else None
    retrieves = config.task == "retrieval"
    check_can_start(config, needs_model=not retrieves and _is_local(config))
    if (folder := resumed_run(config)) and folder.is_finished:
        return wrap_up(folder)
    if retrieves or config.policy.name != "local":
        require_one_process("task=retrieval" if retrieves else f"policy={config.policy.name}")
    with joined(config.policy.device):
        return finish_run(*(_retrieval(config) if retrieves else _episodes(config, source, given)))


def _is_local(config: Config) -> bool:
    return config.policy.name not in SCRIPTED and not config.is_served


def _episodes(
    config: Config, source: RunFolder | None, given: Mapping[str, str]
) -> tuple[RunFolder, dict[str, Any]]:
    env = build_env(config, config.eval.split)
    exam = Exam(
        env, config.eval, example_keys(config, env) | (_seen_keys(config, source, env) if source else set())
    )
    local, policy = _is_local(config), build_policy(config, env, source)
    if local:
        note(f"Profile {config.profile}: {config.model} in {config.policy.dtype} on {env.name}.")
    with start_run(config, f"{env.name}-evaluation") as tracker:
        done = exam.sit(policy, config.seed, saves=tracker.saves)
        done.save(tracker)
    protocol = done.results["protocol"]
    if local:
        protocol.update(model=portable(config)["model"], profile=config.profile)
    if source and local:
        ran = source.config()
        protocol.update(run=str(source.path), run_settings=ran, checkpoint=config.eval.checkpoint)
        protocol["training"] = {"algo": ran["algo"]["name"], "seed": ran["seed"], "finished": False}
    if source and local and source.is_finished:
        earlier = source.results()["protocol"]
        protocol["training"] = earlier["training"]
        keys = [
            "corpus_fingerprint",
            *(["split_fingerprint"] if earlier["split"] == protocol["split"] else []),
        ]
        changed = [key for key in keys if earlier.get(key) != protocol.get(key)]
        if changed and all(key.startswith(_SAME_DATA) for key in given if key.startswith("env.")):
            warn(f"The data has changed since the run ({', '.join(changed)}), so scores are not comparable.")
    return tracker.run, done.results


def _seen_keys(config: Config, source: RunFolder, env: ToolEnv) -> set[str]:
    """The tasks that trained the checkpoint, and those that chose it."""
    if config.eval.checkpoint != BEST:
        return source.trained_keys()
    chosen = source.chosen_keys()
    if chosen is None:  # format 1 has no record, and always chose on the validation split
        chosen = {question_key(task) for task in env.tasks if env.split == "validation"}
    return source.trained_keys() | chosen


def _retrieval(config: Config) -> tuple[RunFolder, dict[str, Any]]:
    data, scope = build_retrieval_data(config), config.eval
    trained: set[str] = set()
    if config.retriever.name != "bm25":
        model = Path(config.retriever.model).expanduser()  # a run, or the folder of weights inside it
        trained = RunFolder(
            model.resolve().parent if (model / "retriever.json").exists() else model
        ).trained_keys()
    if scope.split == HELD_OUT:
        data = data.with_held_out(trained)
    refused = () if scope.allow_trained else trained
    results = evaluate_retrieval(data, config.retriever, scope.split, scope.limit, refused=refused)
    with start_run(config, "retrieval") as tracker:
        tracker.log("eval", 0, results["metrics"])
    return tracker.run, results
