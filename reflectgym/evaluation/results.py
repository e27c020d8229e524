"""What `results.json` holds. A result's protocol is put together here, and nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NotRequired, Required, TypedDict, cast


class TrainingRecord(TypedDict, total=False):
    """What a policy or a retriever was trained on. Each kind of training fills in the keys that it has."""

    algo: str
    seed: Required[int]
    given: list[str]
    """The `algo.*` keys that were set by hand. An algorithm's name stands for the rest."""
    inputs: dict[str, str]
    finished: bool
    warm_start: str | None
    """Where the supervised stage's labels came from."""
    demonstrations: int
    rl_episodes: int
    data_fingerprint: str
    teacher: str | None
    meta_agent: str
    brief: dict[str, Any]
    grounded: bool
    filtered: bool
    rounds: int
    worked_examples: int
    trajectories: int
    stages_fingerprint: str


class Protocol(TypedDict, total=False):
    """All that makes a score what it is. Each environment and policy adds its own settings as further keys."""

    env: str
    task: str
    split: Required[str]
    metric: Required[str]
    """The task's official metric."""
    data: str
    data_fingerprint: str
    """Of the tasks that were played. `split_fingerprint` is of the whole split."""
    split_fingerprint: str
    corpus_fingerprint: str | None
    tools_fingerprint: str
    tasks_in_split: int
    tasks_trained_on: int
    attempts: int
    reward_weights: dict[str, float]
    policy: str
    decoding: dict[str, Any]
    model: str
    profile: str
    inputs: dict[str, str]
    """For each setting that names code or a tool's data, the digest of those files."""
    training: TrainingRecord
    run: str
    run_settings: dict[str, Any]
    checkpoint: str | None
    rescored_from: str
    versions: dict[str, str]


class Summary(TypedDict):
    """The scores of a set of tasks."""

    n: int
    """How many were scored."""
    errors: NotRequired[int]
    """How many failed on every try, and are left out."""
    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    counts: dict[str, int]
    """To how many tasks each metric applied."""
    planning_rounds: NotRequired[dict[str, Any]]
    gain: NotRequired[dict[str, Any]]
    by: NotRequired[dict[str, dict[str, "Summary"]]]
    """The same for each value of each tag."""


class Results(Summary, total=False):
    """A run's scores, and the protocol under which they hold."""

    format: int
    protocol: Required[Protocol]
    stages: dict[str, Summary]
    """The scores after each stage of training."""
    yields: dict[str, Mapping[str, float]]
    rewards: dict[str, float | None]
    mean_return: float
    mean_steps: float
    stops: dict[str, int]
    cut_actions: int
    tool_timeouts: int
    tool_crashes: int
    faults_injected: int


@dataclass(frozen=True)
class Scope:
    """The part of a protocol that the evaluator knows."""

    tasks_in_split: int
    split_fingerprint: str
    tasks_trained_on: int
    metric: str
    attempts: int
    reward_weights: dict[str, float]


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
    rescored_from: str | None = None


def make_results(
    scores: Mapping[str, Any], env: Mapping[str, Any], scope: Scope, policy: Mapping[str, Any]
) -> Results:
    """Join scores to what the environment, the evaluator and the policy each say of themselves."""
    return cast(Results, {**scores, "protocol": {**env, **vars(scope), **policy}})


def with_origin(results: Mapping[str, Any], origin: Origin) -> Results:
    """The results of a whole run."""
    known = {one.name: getattr(origin, one.name) for one in fields(origin)}
    parts = {k: v for k, v in known.items() if v is not None or (k == "checkpoint" and origin.run)}
    return cast(Results, {**results, "protocol": {**results["protocol"], **parts}})
