"""Playing a policy on held-out tasks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import is_among
from reflectgym.envs.qa.sets import SET
from reflectgym.episode import Episode, Status, Stop, Task
from reflectgym.errors import InputError, ServiceError
from reflectgym.evaluation.episodes import episode_row
from reflectgym.evaluation.failures import outcome
from reflectgym.evaluation.results import Scope, make_results
from reflectgym.evaluation.reward_versions import TASKS_PIN, pin_rewards_version
from reflectgym.evaluation.saved_rollouts import SavedRollouts
from reflectgym.evaluation.scores import MAX_ERROR_SHARE, add_best_of, are_too_many, score_episodes
from reflectgym.io.cache import stable_number
from reflectgym.policies import Policy, Rollout
from reflectgym.policies.rollout import play_with_retries
from reflectgym.progress import progress, warn
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.settings import Positive, Section
from reflectgym.storage.results import Results
from reflectgym.storage.saves import ResumeFolder
from reflectgym.storage.tracking import Tracker


@dataclass
class EvalSettings(Section):
    """Which tasks a policy is scored on, and how often."""

    section: ClassVar[str] = "eval"

    split: str | None = None
    """The split to score on. By default it is the one that the environment reports on."""
    limit: Positive | None = None
    """The size of a fixed sample of the split's tasks, or `all`. Under `env=qa` it is of each set."""
    untrained: bool = True
    """Whether training also scores the model as it came."""
    checkpoint: str | None = None
    """A folder of the run's `checkpoints/`, in the place of its final adapter."""
    attempts: Annotated[int, Field(ge=1, le=1000)] = 1
    """How often each task is played. Scores are of the first attempt, and pass@k is added."""
    allow_trained: bool = False
    """Whether to permit tasks that the run trained on."""


@dataclass(frozen=True)
class Evaluation:
    """The first attempt's episodes and their results, and the episodes of any later attempts."""

    episodes: list[Episode]
    results: Results
    later_attempts: list[list[Episode]]

    def save(self, tracker: Tracker, step: float = 0, name: str = "episodes") -> None:
        """Log the scores at a step of the `eval` axis, and write the episodes to `NAME.jsonl`."""
        rounds = self.results["planning_rounds"]["mean"]
        scores = {**self.results["metrics"], "planning_rounds": rounds}
        if "verdict_chance" in self.results:
            scores["verdict_chance"] = self.results["verdict_chance"]
        if "average" in self.results:
            metric = self.episodes[0].metric
            parts: dict[str, Any] = {**self.results["by"][SET], "average": self.results["average"]}
            scores |= {f"{metric}/{name}": part["metrics"][metric] for name, part in parts.items()}
        tracker.log("eval", step, scores)
        tracker.run.write(f"{name}.jsonl", map(episode_row, self.episodes))
        tracker.log_table(name, map(_table_row, self.episodes))
        for number, episodes in enumerate(self.later_attempts, 2):
            tracker.run.write(f"{name}_attempt_{number}.jsonl", map(episode_row, episodes))


class Evaluator:
    """One fixed set of tasks, on which any number of policies can be scored.

    Args:
        env: The environment, on any split.
        settings: The split, the number of tasks and the number of attempts.
        trained_keys: The keys of the tasks that the policy was trained on.

    Raises:
        InputError: Some of the tasks were trained on, and the settings don't allow that.
    """

    def __init__(self, env: ToolEnv, settings: EvalSettings, trained_keys: Collection[str] = ()) -> None:
        split = settings.split or env.report_split
        self.env = env if env.split == split else env.with_split(split)
        self.attempts = settings.attempts
        everything = self.env.tasks
        limited = settings.limit is not None and settings.limit < len(everything)
        self.tasks: Sequence[Task] = (
            self.env.subset(everything, settings.limit or 0) if limited else everything
        )
        self._allows_trained, self._trained_on = settings.allow_trained, set[int]()
        self.check_unseen(trained_keys)
        self.env.rubric.check()

    def check_unseen(self, trained_keys: Collection[str]) -> None:
        """Count the tasks that these keys recognise as trained on, and refuse them unless that is allowed."""
        self._trained_on |= {index for index, task in enumerate(self.tasks) if is_among(task, trained_keys)}
        if self._trained_on and not self._allows_trained:
            raise InputError(
                f"{len(self._trained_on)} of the {len(self.tasks)} tasks to evaluate on are training tasks "
                "of this run, or chose its best checkpoint, so the score would mislead. "
                "Choose another eval.split= or env.data=, or set eval.allow_trained=true."
            )

    def evaluate(
        self,
        policy: Policy,
        seed: int,
        label: str = "Evaluating",
        saves: ResumeFolder | None = None,
        name: str = "eval",
    ) -> Evaluation:
        """Play every task, and score the episodes.

        Args:
            policy: What chooses the actions.
            seed: The seed of the episodes.
            label: The text of the progress bar.
            saves: Where episodes are kept as they end, so that a resumed run plays none twice.
            name: The start of the files' names in `saves`.

        Returns:
            The episodes and their results.

        Raises:
            InputError: What `saves` holds is of other tasks, or of another version of the rewards.
            ServiceError: Too many episodes failed on every try.
        """
        if saves:
            # Training evaluates before RL, and does so again when it resumes, so this guards RL too.
            pin_rewards_version(saves)
            saves.pin(TASKS_PIN, [self.env.identity(self.tasks)])
        with progress(label, len(self.tasks) * self.attempts) as advance:

            def attempt(number: int) -> list[Rollout]:
                store = SavedRollouts(
                    saves.path(f"{name}-{number}.jsonl") if saves else None, self.tasks, advance
                )
                # Beginning a task builds any index of tools, which the protocol must name.
                for index in store.done:
                    self.env.begin(self.tasks[index])
                own_seed = stable_number(seed, number) if number else seed
                rollouts = play_with_retries(policy, self.env, self.tasks, own_seed, store)
                _check_errors([rollout.episode for rollout in rollouts])
                return rollouts

            rollouts = attempt(0)
            later = [[one.episode for one in attempt(number)] for number in range(1, self.attempts)]
        episodes = [rollout.episode for rollout in rollouts]
        for attempts in zip(episodes, *later, strict=True) if later else ():
            add_best_of(attempts)
        if failed := [episode.error for episodes in later for episode in episodes if episode.error]:
            warn(f"{len(failed)} later attempts failed, so pass@k omits their tasks. The first: {failed[0]}")
        scores = score_episodes(episodes, list(self.env.rubric.weights), self.env.most_steps)
        scores["cut_actions"] = sum(segment.cut for rollout in rollouts for segment in rollout.segments)
        scope = Scope(
            tasks_in_split=len(self.env.tasks),
            split_fingerprint=self.env.protocol(self.env.tasks)["data_fingerprint"],
            tasks_trained_on=len(self._trained_on),
            metric=self.env.metric,
            attempts=self.attempts,
            reward_weights=self.env.rubric.weights,
            rewards_version=REWARDS_VERSION,
        )
        results = make_results(scores, self.env.protocol(self.tasks), scope, policy.describe())
        _warn_of_lost_scores(episodes, results)
        return Evaluation(episodes, results, later)


def _table_row(episode: Episode) -> dict[str, object]:
    return {
        "task": episode.task.id,
        "question": episode.task.question,
        "gold": "; ".join(episode.asked.answers),
        "answer": episode.answer or "",
        "outcome": outcome(episode),
        "return": float(episode.total_reward),
        "rewards_version": REWARDS_VERSION,
        "steps": "\n\n".join(f"{s.action.text}\n{s.observation}\n{s.rewards}" for s in episode.steps),
    }


def _check_errors(episodes: Sequence[Episode]) -> None:
    """Each set has a score of its own, and a small one could be lost within the share of the whole."""
    groups = {"episodes": list(episodes)}
    for episode in episodes:
        if SET in episode.task.tags:
            groups.setdefault(f"episodes of {episode.task.tags[SET]}", []).append(episode)
    for name, group in groups.items():
        errors = [episode.error for episode in group if episode.error]
        if are_too_many(len(errors), len(group)):
            raise ServiceError(
                f"{len(errors)} of {len(group)} {name} failed on every try. That is over "
                f"{MAX_ERROR_SHARE:.0%}, so the run is unfinished and has no score. "
                f"The first error: {errors[0]}"
            )


def _warn_of_lost_scores(episodes: Sequence[Episode], results: Results) -> None:
    if results["errors"]:
        first = next(episode.error for episode in episodes if episode.error)
        warn(f"{results['errors']} episodes failed, and are left out of the scores. The first error: {first}")
    if results["tool_timeouts"]:
        warn(
            f"{results['tool_timeouts']} tool calls timed out, which may lower the score. "
            "See env.tool_timeout."
        )
    if results["tool_crashes"]:
        text = next(r.text for episode in episodes for r in episode.results if r.status == Status.CRASHED)
        warn(f"{results['tool_crashes']} tool calls crashed, which may lower the score. The first: {text}")
    protocol = results["protocol"]
    unmet = [episode.task.id for episode in episodes if episode.metrics.get("needs_met", 1) < 1]
    if protocol["policy"] == "oracle" and unmet:
        warn(
            f"The oracle left needs unmet in {len(unmet)} tasks, such as {', '.join(unmet[:5])}. "
            "Check the tools and the gold calls."
        )
    if protocol.get("faults", {}).get("rate") and not results["faults_injected"]:
        warn("No fault was injected: no valid call was made, or none that env.faults.kinds can hit.")
    if cut := results["cut_actions"]:
        warn(f"{cut} actions were cut short, which may lower the score. See policy.max_action_tokens.")
    if spent := results["stops"].get(Stop.TOKEN_BUDGET):
        warn(
            f"{spent} episodes ran out of tokens, and count as misses. "
            "See policy.max_tokens, or the server's."
        )
