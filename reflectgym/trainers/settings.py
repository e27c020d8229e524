"""Settings of the stages of training. They live apart so that reading them imports no torch."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from reflectgym.errors import InputError, check_address
from reflectgym.inference.settings import VllmSettings
from reflectgym.settings import Count, NonNegative, Positive, Section, Share

LearningRate = Annotated[float, Field(ge=0, le=1)]


@dataclass
class WarmupSettings(Section):
    """The warm start: supervised training on scripted demonstrations or your own examples, before RL."""

    section: ClassVar[str] = "warmup"

    episodes: Count = 200
    """How many scripted demonstrations to train on. With `warmup.data` or `run`, the default is 0."""
    data: str | None = None
    """Your own examples: a file of chats or of episodes, or a run, whose `episodes.jsonl` is taken."""
    successes_only: bool = True
    """Whether to leave out the episodes of `warmup.data` that did not succeed."""
    epochs: Positive = 1
    """How many passes to make over the demonstrations."""
    batch_size: Positive = 4
    """How many demonstrations go into one update."""
    learning_rate: LearningRate = 1e-3
    """The peak learning rate. The rate warms up, and then decays linearly."""
    mistakes: Share = 0.15
    """The share of demonstrations that make a mistake and recover from it."""
    misses: Share = 0.4
    """The chance, at each step, of a miss that a policy might make, where the environment knows some."""
    noise: Share = 0.0
    """The chance, after each result, that the demonstrator answers too early."""
    cache: bool = True
    """Whether runs with the same warm start compute it only once."""


@dataclass
class CorrectionSettings(Section):
    """On-policy correction: supervised training on the states that the policy reaches, before RL."""

    section: ClassVar[str] = "correction"

    episodes: Count = 0
    """How many episodes to play and correct. 0 skips the stage. A budget's is cut to `warmup.episodes`."""
    rounds: Positive = 2
    """How many rounds of playing and training share those episodes."""
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    """The sampling temperature. 0 reaches the states that a greedy evaluation does."""
    epochs: Positive = 1
    """How many passes to make over a round's episodes."""
    batch_size: Positive = 4
    """How many episodes go into one update."""
    learning_rate: LearningRate = 5e-4
    """The peak learning rate of each round."""


@dataclass
class TrainSettings(Section):
    """The size, the optimiser and the sampling of RL, whatever the algorithm."""

    section: ClassVar[str] = "train"

    steps: Count = 100
    """How many rounds of rollout and update to run. 0 skips RL."""
    tokens: Positive | None = None
    """A budget of sampled tokens. RL ends with the step that reaches it, or after `train.steps`."""
    tasks_per_step: Positive = 4
    """How many tasks each step plays."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """How many episodes are played of each task."""
    updates_per_step: Positive = 2
    """How many optimiser steps share a step's episodes. With one, clipping never takes effect."""
    micro_batch: Positive = 8
    """The most episodes in one backward pass. It changes the memory, and not the gradient."""
    learning_rate: LearningRate = 1e-4
    """AdamW's learning rate, which stays constant."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """The sampling temperature of the episodes that are trained on."""
    max_grad_norm: NonNegative = 1.0
    """The norm that the gradient is clipped to. 0 turns clipping off."""
    gradient_checkpointing: bool = False
    """Whether to save memory by computing activations again in the backward pass."""
    save_every: Positive = 50
    """How many steps lie between saved adapters."""
    saved_groups: Annotated[int, Field(ge=0, le=1000)] = 16
    """The most groups that are saved with their rewards and advantages, for the report."""
    validation_tasks: Count = 100
    """How many tasks each saved adapter is scored on, to choose the best. 0 keeps no best one."""
    vllm: Literal["colocate", "server"] | None = None
    """Where vLLM runs: on the model's own GPUs, or as a server. Either sets `policy.engine=vllm`."""
    vllm_url: str = "http://localhost:8000"
    """The address of the vLLM server."""
    vllm_memory: Annotated[float, Field(ge=0.01, le=1)] = 0.3
    """The share of each GPU's memory that a colocated vLLM takes."""
    vllm_tensor_parallel: Positive = 1
    """How many GPUs each colocated copy of vLLM spans."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address("train.vllm_url", self.vllm_url, "http://localhost:8000")
        if self.episodes_per_step % self.updates_per_step:
            raise InputError(
                f"train.updates_per_step={self.updates_per_step} must divide a step's "
                f"{self.episodes_per_step} episodes (train.tasks_per_step times train.group_size)."
            )

    def pass_size(self, processes: int) -> int:
        """The episodes in each backward pass. TRL averages passes evenly, so they must be of one size."""
        per_rank = self.episodes_per_step // self.updates_per_step // processes
        return max(size for size in range(1, self.micro_batch + 1) if per_rank % size == 0)

    @property
    def vllm_settings(self) -> VllmSettings:
        """Where vLLM runs, if it is the engine."""
        url = self.vllm_url if self.vllm == "server" else None
        return VllmSettings(url, self.vllm_memory, self.vllm_tensor_parallel)

    @property
    def episodes_per_step(self) -> int:
        """How many episodes one step trains on."""
        return self.tasks_per_step * self.group_size
