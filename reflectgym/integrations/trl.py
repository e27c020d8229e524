"""What a stock TRL `GRPOTrainer` needs to train on an environment: its rows, its rollouts and its reward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from datasets import Dataset
from trl import GRPOTrainer
from trl.models import unwrap_model_for_generation

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode, Task
from reflectgym.errors import InputError, ServiceError
from reflectgym.inference import ranks
from reflectgym.inference.chat import ChatFormat
from reflectgym.integrations.generate import GenerateQueue, TrainersEngine, VllmQueue
from reflectgym.integrations.player import shareable
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.rollout import Rollout, play_with_retries
from reflectgym.policies.settings import PolicySettings


def task_dataset(env: ToolEnv) -> Dataset:
    """List an environment's tasks as a `train_dataset` or an `eval_dataset`.

    Args:
        env: The environment.

    Returns:
        A row for each task. Its `prompt` only names the task, since TRL passes no other column on.
    """
    return Dataset.from_dict({"prompt": [_key(env, task) for task in env.tasks]})


def episode_return(episodes: Sequence[Episode], log_metric: Callable[..., None], **_: Any) -> list[float]:
    """The reward function that goes with `RolloutFunc`. It also logs `success`.

    Args:
        episodes: The episodes that were played.
        log_metric: TRL's logger.

    Returns:
        The sum of each episode's rewards.
    """
    log_metric("success", fmean(episode.metrics["success"] for episode in episodes))
    return [episode.total_reward for episode in episodes]


class RolloutFunc:
    """A `rollout_func` that plays whole episodes, and gives a loss only to the tokens that the model wrote.

    It samples as the trainer's config says, where `max_completion_length` is the limit of one action.

    Args:
        env: The environment of the `train_dataset`.
        eval_env: The environment of the `eval_dataset`, if there is one.
        max_tokens: The most tokens in a whole episode. The model's context length also bounds it.
    """

    def __init__(self, env: ToolEnv, eval_env: ToolEnv | None = None, max_tokens: int = 4096) -> None:
        # The trainer bounds an action, and how many episodes there are.
        self._settings = PolicySettings(max_tokens=max_tokens, max_action_tokens=max_tokens, batch_size=1024)
        self._envs = {"env": shareable(env), "eval_env": shareable(eval_env or env)}
        self._tasks = {role: {_key(one, t): t for t in one.tasks} for role, one in self._envs.items()}
        self._chat: ChatFormat | None = None

    def __call__(self, prompts: Sequence[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        """Play an episode for each prompt. TRL has already repeated each for its group.

        Raises:
            InputError: A prompt names no task, or the trainer is set up in a way that this can't serve.
            ServiceError: An episode failed on every try.
        """
        role = "env" if trainer.model.training else "eval_env"
        # The policy shares the episodes out among the processes, and gives each process all the rollouts.
        tasks = [self._task(role, prompt) for prompt in ranks.gathered(prompts)]
        with self._policy(trainer) as policy:
            rollouts = play_with_retries(policy, self._envs[role], tasks, seed=trainer.state.global_step)
        _check(rollouts, policy.max_tokens)
        rows = [_row(rollouts[index]) for index in ranks.share(len(rollouts))]
        return {column: [row[column] for row in rows] for column in rows[0]}

    def _task(self, role: str, prompt: Any) -> Task:
        if not isinstance(prompt, str) or prompt not in self._tasks[role]:
            raise InputError(
                f"The prompt {prompt!r:.80} names no task of RolloutFunc's {role}. "
                f"Make the data set with task_dataset({role})."
            )
        return self._tasks[role][prompt]

    @contextmanager
    def _policy(self, trainer: GRPOTrainer) -> Iterator[LocalPolicy]:
        if trainer.tools:
            raise InputError("With tools of its own, TRL would train on the observations. Take them out.")
        if self._chat is None or self._chat.tokenizer is not trainer.processing_class:
            self._chat = ChatFormat(trainer.processing_class)
        policy = LocalPolicy(trainer.accelerator.unwrap_model(trainer.model), self._chat, self._settings)
        if trainer.use_vllm:
            yield policy.with_engine(TrainersEngine(policy, VllmQueue(trainer.vllm_generation)))
            return
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise InputError("Under FSDP or DeepSpeed, RolloutFunc samples only with use_vllm=True.")
        with unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
        ) as model:
            queue = GenerateQueue(model, trainer.generation_config, self._chat.stop_tokens)
            yield policy.with_engine(TrainersEngine(policy, queue))


def _key(env: ToolEnv, task: Task) -> str:
    return f"{env.name}/{env.split}/{task.id}"


def _check(rollouts: Sequence[Rollout], max_tokens: int) -> None:
    """TRL takes a completion for every prompt, so an episode with no score stops the training."""
    if errors := [rollout.episode.error for rollout in rollouts if rollout.episode.error]:
        raise ServiceError(
            f"{len(errors)} of {len(rollouts)} episodes failed on every try, so training stops. "
            f"The first error: {errors[0]}"
        )
    if unplayed := [rollout.episode.task.id for rollout in rollouts if not rollout.segments]:
        raise InputError(
            f"The prompt of task {unplayed[0]} leaves no room for an action in {max_tokens} tokens. "
            "Raise max_tokens, or choose a model with a longer context."
        )


def _row(rollout: Rollout) -> dict[str, Any]:
    sequence, start = rollout.sequence(), len(rollout.segments[0].context)
    logprobs = (logprob for segment in rollout.segments for logprob in segment.logprobs)
    sampled = dict(zip(sequence.trained, logprobs, strict=True))
    places = range(start, len(sequence.ids))
    return {
        "prompt_ids": sequence.ids[:start],
        "completion_ids": sequence.ids[start:],
        "logprobs": [sampled.get(place, 0.0) for place in places],
        "env_mask": [int(place in sampled) for place in places],
        "episodes": rollout.episode,
    }
