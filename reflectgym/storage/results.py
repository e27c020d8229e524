"""What `results.json` holds, as typed dictionaries."""

from collections.abc import Mapping
from typing import Any, NotRequired, Required, TypedDict


class Start(TypedDict):
    """The run whose policy a training started from."""

    run: str
    checkpoint: str | None
    method: str
    """Its algorithm and environment, and a digest that the seeds of one method share."""
    training: "TrainingRecord"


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
    correction: str | None
    """What supervised the on-policy correction. It is None or absent where there was none."""
    correction_episodes: int
    rl_episodes: int
    rl_tokens: int
    """How many tokens RL sampled."""
    started_from: Start
    rewards_version: int
    """The version of the rewards in training. A record that lacks it had version 1."""
    data_fingerprint: str
    teacher: str | None
    meta_agent: str
    brief: dict[str, Any]
    grounded: bool
    kinds: list[str]
    attempts: int
    guided_attempts: int
    demonstrated: bool
    reviews: str
    filtered: bool
    rounds: int
    worked_examples: int
    trajectories: int
    stages_fingerprint: str


class Protocol(TypedDict, total=False):
    """The conditions of a score. Each environment and policy adds its own settings as further keys."""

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
    corpus: str | None
    corpus_passages: int
    pool_size: int
    retriever: dict[str, Any] | None
    tool_retriever: dict[str, Any] | None
    candidates: str
    max_steps: int
    faults: dict[str, Any]
    system_prompt: str
    """It is absent where the built-in prompt was used."""
    parts: dict[str, "Protocol"]
    """The protocol of each environment in a mixture."""
    tasks_in_split: int
    tasks_trained_on: int
    attempts: int
    reward_weights: dict[str, float]
    rewards_version: int
    """The version of the rewards that scored the episodes. A run that lacks it had version 1."""
    policy: str
    saw_labels: bool
    """Whether the gold answer told the policy when to try again."""
    worked_examples: int
    decoding: dict[str, Any]
    engine: str
    """What sampled a local model's tokens. It is absent for the built-in engine."""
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


class Mean(TypedDict):
    """A mean over tasks, with the two ends of its 95% interval."""

    mean: float
    interval: list[float]


class Gain(Mean):
    """The change in a metric since the stage before, over the `n` tasks that failed in neither stage."""

    metric: str
    n: int
    errors: int


class Recall(TypedDict):
    """How often a verdict was the true one, and the share of those times that the policy gave it."""

    n: int
    recall: float


class Review(TypedDict):
    """What became of the first answers that were reviewed."""

    wrong: int
    caught: int
    """Of the wrong ones, those that the review called wrong."""
    mended: int
    """Of the wrong ones, those that ended right."""
    right: int
    doubted: int
    """Of the right ones, those that the review called wrong."""
    spoiled: int
    """Of the right ones, those that ended wrong."""
    gain: Mean
    """The task's metric at the end, less that of the first answer."""


class Average(TypedDict):
    """The unweighted mean of several sets' scores. A metric that some set lacks is left out."""

    sets: list[str]
    metrics: dict[str, float]
    intervals: dict[str, list[float]]


class Summary(TypedDict):
    """The scores of a set of tasks."""

    n: int
    """How many tasks were scored."""
    errors: NotRequired[int]
    """How many tasks failed on every try, and are left out."""
    metrics: dict[str, float]
    """The mean of each metric."""
    intervals: dict[str, list[float]]
    """The two ends of each mean's 95% interval."""
    interval_method: NotRequired[str]
    """Results that lack it are older, and hold percentile bootstraps."""
    counts: dict[str, int]
    """To how many tasks each metric applied."""
    planning_rounds: NotRequired[Mean]
    """The steps of an episode, not counting reviews."""
    verdicts_judged: NotRequired[dict[str, int]]
    """How many of the policy's verdicts were judged, by what the right verdict was."""
    verdicts_by_position: NotRequired[dict[str, dict[str, Recall]]]
    """The same for each position, such as `step 2` or `review 4`, with each true verdict's recall."""
    verdict_chance: NotRequired[float]
    """The `verdict_balanced_accuracy` of a rule that knows only the position."""
    review: NotRequired[Review]
    """What the reviews of first answers did, where there were any."""
    gain: NotRequired[Gain]
    """A stage's gain over the stage before it."""
    by: NotRequired[dict[str, dict[str, "Summary"]]]
    """The same scores for each value of each tag."""
    average: NotRequired[Average]
    """Where the tasks are of several sets, their average. `metrics` pools the tasks of all."""


class Scores(Summary, total=False):
    """A summary, with what only episodes have. A retriever's scores lack these keys."""

    rewards: dict[str, float | None]
    """Each reward's mean weighted part of the return. It is None for one that applied to no episode."""
    mean_return: float
    mean_steps: float
    stops: dict[str, int]
    """How many episodes ended in each way."""
    cut_actions: int
    """How many actions reached `policy.max_action_tokens`."""
    tool_timeouts: int
    tool_crashes: int
    faults_injected: int


class Results(Scores, total=False):
    """A run's scores, and the protocol under which they hold."""

    format: int
    """The version of the run folder's format."""
    protocol: Required[Protocol]
    stages: dict[str, Summary]
    """The scores after each stage of training."""
    yields: dict[str, Mapping[str, float]]
    """What each stage of AutoAct or FireAct made and dropped."""
