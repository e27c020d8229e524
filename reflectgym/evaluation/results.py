"""Making a run's results. A protocol is put together here, and nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, cast

from reflectgym.storage.results import Results, Scores, Summary, TrainingRecord


@dataclass(frozen=True)
class Scope:
    """The part of a protocol that the evaluator knows."""

    tasks_in_split: int
    split_fingerprint: str
    tasks_trained_on: int
    metric: str
    attempts: int
    reward_weights: dict[str, float]
    rewards_version: int


@dataclass(frozen=True)
class RetrievalScope:
    """The protocol of a retriever's scores."""

    data: str
    data_fingerprint: str
    corpus_fingerprint: str
    pool_size: int
    split: str
    tasks_in_split: int
    metric: str
    retriever: dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """The part of a protocol that says where the policy came from. What is None doesn't apply."""

    inputs: dict[str, str]
    model: str | None = None
    profile: str | None = None
    training: TrainingRecord | None = None
    run: str | None = None
    run_settings: dict[str, Any] | None = None
    checkpoint: str | None = None
    reward_weights: dict[str, float] | None = None
    rewards_version: int | None = None
    rescored_from: str | None = None


def make_results(scores: Scores, env: Mapping[str, Any], scope: Scope, policy: Mapping[str, Any]) -> Results:
    """Join scores to what the environment, the evaluator and the policy each say of themselves."""
    return cast(Results, {**scores, "protocol": {**env, **vars(scope), **policy}})


def make_retrieval_results(scores: Summary, scope: RetrievalScope) -> Results:
    """Join a retriever's scores to their protocol."""
    return cast(Results, {**scores, "protocol": {"task": "retrieval", **vars(scope)}})


def with_origin(results: Mapping[str, Any], origin: Origin) -> Results:
    """The results of a whole run."""
    known = {one.name: getattr(origin, one.name) for one in fields(origin)}
    parts = {k: v for k, v in known.items() if v is not None or (k == "checkpoint" and origin.run)}
    # A later evaluation or rescoring has a version of its own, and takes this record along as it is.
    if origin.training and not origin.run and (version := results["protocol"].get("rewards_version")):
        parts["training"] = {**origin.training, "rewards_version": version}
    return cast(Results, {**results, "protocol": {**results["protocol"], **parts}})
