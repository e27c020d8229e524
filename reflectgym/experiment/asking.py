"""Using a trained policy: one question, played with the run's own tools."""

from dataclasses import dataclass

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode
from reflectgym.errors import InputError, ServiceError
from reflectgym.experiment.builders import build_env, build_policy
from reflectgym.experiment.config import Config
from reflectgym.experiment.evaluating import resolve_evaluation
from reflectgym.experiment.keys import Given
from reflectgym.experiment.unread import Job, refuse_unread
from reflectgym.policies import Policy
from reflectgym.policies.rollout import play_with_retries
from reflectgym.rewards import default_rewards
from reflectgym.storage.run_folder import RunFolder


@dataclass(frozen=True)
class LoadedRun:
    """A run's policy and environment, in memory."""

    config: Config
    env: ToolEnv
    policy: Policy

    @classmethod
    def load(cls, run: RunFolder, given: Given) -> "LoadedRun":
        """`given` changes the run's settings, as it would for an evaluation."""
        config = resolve_evaluation({**given, "run": str(run.path)}).config
        if config.task == "retrieval":
            raise InputError(
                f"{run.path} holds a retriever, and no policy. Try reflectgym tools, with query=."
            )
        refuse_unread(config, given, Job.ASKING)
        config.rewards = default_rewards()  # nothing is scored, so the user's rewards need not be at hand
        env = build_env(config, config.eval.split)
        return cls(config, env, build_policy(config, env, run))

    def ask(self, question: str) -> Episode:
        """Play one ungraded episode."""
        if not question.strip():
            raise InputError("The question is empty.")
        env = self.env.with_question(question.strip())
        (rollout,) = play_with_retries(self.policy, env, env.tasks, self.config.seed)
        if rollout.episode.error:
            raise ServiceError(f"The episode failed on every try. {rollout.episode.error}")
        return rollout.episode
