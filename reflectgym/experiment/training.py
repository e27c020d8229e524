"""Running a training experiment, from its settings to its finished folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.registry import label_of
from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import question_key
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.experiment.builders import (
    build_brief,
    build_env,
    build_lazy_model,
    build_local_model,
    build_retrieval_data,
    example_keys,
)
from reflectgym.experiment.config import Config
from reflectgym.experiment.evaluating import source_run
from reflectgym.experiment.inputs import Inputs
from reflectgym.experiment.keys import Given, is_null
from reflectgym.experiment.launch import check_batches, check_engine, joined
from reflectgym.experiment.layers import Resolved, resolve
from reflectgym.experiment.lifecycle import finish_run, finished_run, run_to_resume, start_run
from reflectgym.experiment.lineage import Lineage, start_record, starting_settings
from reflectgym.experiment.unread import refuse_unread
from reflectgym.inference.cpu.memory import collection_paused, return_freed_memory
from reflectgym.io.hub import without_bars
from reflectgym.policies.settings import TINY
from reflectgym.progress import note
from reflectgym.storage.extension import Extension
from reflectgym.storage.results import TrainingRecord
from reflectgym.storage.run_folder import RunFolder
from reflectgym.trainers.autoact.settings import AutoActSettings, SynthesisSettings
from reflectgym.trainers.base import Trainer
from reflectgym.trainers.retriever.run import RetrieverTrainer
from reflectgym.trainers.retriever.settings import RetrieverTraining

if TYPE_CHECKING:
    from reflectgym.policies.local import LocalPolicy
    from reflectgym.trainers.policy import PolicyTrainer


@dataclass(frozen=True)
class _Job:
    trainer: Trainer
    label: str
    policy: "LocalPolicy | None" = None  # a retriever has none


def resolve_training(given: Given) -> Resolved:
    """The settings of a training: those given, over those of the run that `run=` names."""
    source = None if is_null(given.get("run")) else source_run(given["run"])
    return resolve(given, starting_settings(source, given) if source else None)


def training_config(given: Given) -> Config:
    """The config of a training run. A setting that the run would ignore is refused."""
    config = resolve_training(given).config
    refuse_unread(config, given)
    return config


def run_training(config: Config) -> RunFolder:
    """Train and evaluate, or go on with a run that was stopped."""
    if config.policy.device.partition(":")[2] not in ("", "0"):
        raise InputError("Training takes the first visible GPU. Choose another with CUDA_VISIBLE_DEVICES.")
    check_batches(config, trains_one_policy=isinstance(config.algo, GRPO))
    check_engine(config, has_roles=isinstance(config.algo, SynthesisSettings))
    if folder := finished_run(config, needs_model=not isinstance(config.algo, RetrieverTraining)):
        return folder
    # The other processes must read this before the first one reopens the folder.
    extension = Extension.of(run) if (run := run_to_resume(config)) else None
    with joined(config.policy.device):
        job = _job(config, extension)
        note(job.trainer.summary if job.policy is None else _announcement(config, job.trainer))
        with start_run(config, job.label) as tracker:
            if job.policy and config.model == TINY:
                _keep_base_model(job.policy, tracker.run)
            trained = job.trainer.train(tracker)
        inputs = Inputs.digests_of(tracker.run)
        given = [key for key in config.given if key.startswith("algo.")]
        record: TrainingRecord = {**trained.record, "given": given, "inputs": inputs}
        if source := source_run(config.run):
            record["started_from"] = start_record(source, config.eval.checkpoint)
        origin = Origin(inputs, training=record)
        if job.policy:
            origin = replace(origin, model=config.portable()["model"], profile=config.profile)
        return finish_run(tracker.run, with_origin(trained.results, origin))


def build_policy_trainer(config: Config, extension: Extension | None = None) -> "PolicyTrainer":
    """The warm start and RL that a config describes, ready to train."""
    assert isinstance(config.algo, GRPO)
    with collection_paused():
        env = build_env(config, "train")
        return_freed_memory()
        evaluator = _evaluator(config, env)
        lineage = Lineage(config, evaluator)
        policy = build_local_model(config, env, lineage.weights_from)

        from reflectgym.trainers.policy import PolicyTrainer

    return PolicyTrainer(
        policy=policy,
        env=env,
        evaluator=evaluator,
        lora=config.lora,
        warmup=config.warmup,
        correction=config.correction,
        settings=config.train,
        algo=config.algo,
        seed=config.seed,
        evaluate_untrained=config.eval.untrained,
        first_stage="start" if config.run else "untrained",
        chats=lineage.chats,
        loader=lineage.load_policy,
        inherited=lineage.tasks,
        extension=extension,
    )


def _job(config: Config, extension: Extension | None) -> _Job:
    if isinstance(config.algo, RetrieverTraining):
        data = build_retrieval_data(config)
        return _Job(RetrieverTrainer(data, config.algo, config.model, config.seed), "retriever")
    if isinstance(config.algo, SynthesisSettings):
        return _synthesis_job(config, config.algo)
    trainer = build_policy_trainer(config, extension)
    label = re.sub(r"[^\w.+-]+", "_", label_of(config.algo))
    return _Job(trainer, f"{trainer.env.name}-{label}", trainer.policy)


def _synthesis_job(config: Config, algo: SynthesisSettings) -> _Job:
    brief, env = build_brief(config), build_env(config, "train")
    evaluator = _evaluator(config, env)
    base = build_local_model(config, env)

    from reflectgym.trainers.autoact.fireact import FireActTrainer
    from reflectgym.trainers.autoact.run import AutoActTrainer

    meta_agent = algo.meta_agent if isinstance(algo, AutoActSettings) else None
    shared: Mapping[str, Any] = {
        "base": base,
        "base_name": config.model,
        "teacher": build_lazy_model(config, algo.teacher or meta_agent, base),
        "env": env,
        "evaluator": evaluator,
        "brief": brief,
        "lora": config.lora,
        "rl": config.train,
        "seed": config.seed,
        "evaluate_untrained": config.eval.untrained,
    }
    label = f"{env.name}-{algo.name}"
    if not isinstance(algo, AutoActSettings):
        return _Job(FireActTrainer(settings=algo, **shared), label, base)
    # The team keeps these, and may be evaluated from another folder.
    settings = replace(algo, library=config.portable()["algo"]["library"])
    writer = build_lazy_model(config, meta_agent, base)
    return _Job(AutoActTrainer(settings=settings, meta_agent=writer, **shared), label, base)


def _evaluator(config: Config, train: ToolEnv) -> Evaluator:
    return Evaluator(train, config.eval, set(map(question_key, train.tasks)) | example_keys(config, train))


def _announcement(config: Config, trainer: Trainer) -> str:
    return f"Profile {config.profile}: {config.model} in {config.policy.dtype} {trainer.summary}"


@without_bars()
def _keep_base_model(policy: "LocalPolicy", run: RunFolder) -> None:
    """A model that was built on the spot stays with the run, since a later release may build another."""
    from reflectgym.inference.adapters import has_adapters

    model, weights = policy.model, None
    if has_adapters(model):
        model.peft_config["default"].base_model_name_or_path = str(run.base_model.resolve())
        model = model.get_base_model()
        weights = {k.replace(".base_layer", ""): v for k, v in model.state_dict().items() if "lora_" not in k}
    model.save_pretrained(run.base_model, state_dict=weights)
    policy.chat.tokenizer.save_pretrained(run.base_model)
