"""Running an evaluation, from its settings to its finished folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import question_key
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.evaluation.retrieval.data import HELD_OUT
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.evaluation.reward_versions import started_under
from reflectgym.experiment.builders import build_env, build_policy, build_retrieval_data, example_keys
from reflectgym.experiment.config import Config
from reflectgym.experiment.inputs import Inputs
from reflectgym.experiment.keys import Given
from reflectgym.experiment.launch import check_engine, joined, require_one_process
from reflectgym.experiment.layers import Resolved, resolve
from reflectgym.experiment.lifecycle import finish_run, finished_run, start_run
from reflectgym.experiment.saved import saved_settings
from reflectgym.experiment.unread import refuse_unread
from reflectgym.policies.settings import TEAM
from reflectgym.progress import note, warn
from reflectgym.storage.results import TrainingRecord
from reflectgym.storage.run_folder import BEST, RunFolder
from reflectgym.storage.saves import ResumeFolder

# These settings of an environment leave its data alone.
_SAME_DATA = ("env.faults.", "env.reflection", "env.context", "env.max_steps", "env.system_prompt")


def resolve_evaluation(given: Given) -> Resolved:
    """The settings of an evaluation: those given, over those of the run that `run=` names."""
    given = dict(given)
    if "endpoint.url" in given and "model" in given and "endpoint.model" not in given:
        given["endpoint.model"] = given.pop("model")
    source = source_run(given.get("run"))
    return resolve(given, saved_settings(source, given) if source else None, "evaluate")


def evaluation_config(given: Given) -> Config:
    """The config of an evaluation. A setting that it would ignore is refused."""
    config = resolve_evaluation(given).config
    refuse_unread(config, config.given)
    return config


def source_run(path: str | None) -> RunFolder | None:
    """The run that `run=` names."""
    return RunFolder.open(Path(path).expanduser()) if path else None


def run_evaluation(config: Config) -> RunFolder:
    """Score a policy or a retriever, or go on with an evaluation that was stopped."""
    retrieves = config.task == "retrieval"
    if folder := finished_run(config, needs_model=not retrieves and config.is_local):
        return folder
    if retrieves or config.policy.name != "local":
        require_one_process("task=retrieval" if retrieves else f"policy={config.policy.name}")
    check_engine(config, has_roles=config.policy.name == TEAM)
    with joined(config.policy.device):
        return _retrieval(config) if retrieves else _episodes(config)


def _episodes(config: Config) -> RunFolder:
    source, env = source_run(config.run), build_env(config, config.eval.split)
    seen = example_keys(config, env) | (_seen_keys(config, source, env) if source else set())
    evaluator, policy = Evaluator(env, config.eval, seen), build_policy(config, env, source)
    if config.is_local:
        note(f"Profile {config.profile}: {config.model} in {config.policy.dtype} on {env.name}.")
    with start_run(config, f"{env.name}-evaluation") as tracker:
        done = evaluator.evaluate(policy, config.seed, saves=tracker.saves)
        done.save(tracker)
    origin = Origin(Inputs.digests_of(tracker.run))
    if config.is_local:
        origin = replace(origin, model=config.portable()["model"], profile=config.profile)
    if config.is_local and source:
        _warn_of_changed_data(config, source, done.results["protocol"])
        origin = replace(
            origin,
            run=str(source.path),
            run_settings=source.config(),
            checkpoint=config.eval.checkpoint,
            training=training_of(source),
        )
    return finish_run(tracker.run, with_origin(done.results, origin))


def training_of(source: RunFolder) -> TrainingRecord:
    """The record of a run's training, finished or not."""
    if source.is_finished:
        return source.results()["protocol"]["training"]
    ran = source.config()
    record: TrainingRecord = {"algo": ran["algo"]["name"], "seed": ran["seed"], "finished": False}
    record["rewards_version"] = started_under(ResumeFolder(source.saves))
    if (source.checkpoints / "correction").exists():
        record["correction"] = "the train split's gold labels"
    return record


def _warn_of_changed_data(config: Config, source: RunFolder, now: Mapping[str, Any]) -> None:
    if source.is_finished and all(k.startswith(_SAME_DATA) for k in config.given if k.startswith("env.")):
        then: Mapping[str, Any] = source.results()["protocol"]
        keys = ["corpus_fingerprint", *["split_fingerprint"] * (then["split"] == now["split"])]
        if changed := [key for key in keys if then.get(key) != now.get(key)]:
            warn(f"The data has changed since the run ({', '.join(changed)}), so scores are not comparable.")


def _seen_keys(config: Config, source: RunFolder, env: ToolEnv) -> set[str]:
    """The tasks that trained the checkpoint, and those that chose it."""
    if config.eval.checkpoint != BEST:
        return source.trained_keys()
    chosen = source.chosen_keys()
    if chosen is None:  # format 1 has no record, and always chose on the validation split
        chosen = {question_key(task) for task in env.tasks if env.split == "validation"}
    return source.trained_keys() | chosen


def _retrieval(config: Config) -> RunFolder:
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
    return finish_run(tracker.run, with_origin(results, Origin(Inputs.digests_of(tracker.run))))
