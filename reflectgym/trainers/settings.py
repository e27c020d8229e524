"""Settings of the warm start and of RL. They live apart so that reading them imports no torch."""

from dataclasses import dataclass

from reflectgym.errors import InputError, check_address, check_choice, check_range


@dataclass
class WarmupSettings:
    episodes: int = 200  # demonstrations; 0 skips the warm start
    epochs: int = 1
    batch_size: int = 4
    learning_rate: float = 1e-3
    mistakes: float = 0.15  # the share that recover from a slip
    noise: float = 0.0  # the chance, after each result, that the demonstrator answers too early
    cache: bool = True  # runs with the same warm start compute it once

    def __post_init__(self) -> None:
        check_range("warmup.episodes", self.episodes, 0)
        check_range("warmup.epochs", self.epochs, 1)
        check_range("warmup.batch_size", self.batch_size, 1)
        check_range("warmup.learning_rate", self.learning_rate, 0, 1)
        check_range("warmup.mistakes", self.mistakes, 0, 1)
        check_range("warmup.noise", self.noise, 0, 1)


@dataclass
class TrainSettings:
    steps: int = 100  # rounds of rollout and update; 0 skips RL
    tasks_per_step: int = 4
    group_size: int = 8  # episodes of each task
    updates_per_step: int = 2  # optimiser steps; with one, clipping could never fire
    micro_batch: int = 8  # episodes in one backward pass; it changes the memory and not the gradient
    learning_rate: float = 1e-4
    temperature: float = 1.0
    max_grad_norm: float = 1.0
    gradient_checkpointing: bool = False
    save_every: int = 50  # steps
    validation_tasks: int = 100  # that each saved step is scored on; 0 for none
    vllm: str | None = None  # colocate or server: vLLM samples RL's episodes
    vllm_url: str = "http://localhost:8000"  # of the server
    vllm_memory: float = 0.3  # the share of each GPU that a colocated vLLM takes
    vllm_tensor_parallel: int = 1  # GPUs for each colocated copy

    def __post_init__(self) -> None:
        check_range("train.steps", self.steps, 0)
        check_range("train.validation_tasks", self.validation_tasks, 0)
        check_range("train.group_size", self.group_size, 2)
        check_range("train.learning_rate", self.learning_rate, 0, 1)
        check_range("train.temperature", self.temperature, 0.01, 100)
        check_range("train.max_grad_norm", self.max_grad_norm, 0)
        for name in (
            "tasks_per_step",
            "updates_per_step",
            "micro_batch",
            "save_every",
            "vllm_tensor_parallel",
        ):
            check_range(f"train.{name}", getattr(self, name), 1)
        if self.vllm is not None:
            check_choice("train.vllm", self.vllm, ("colocate", "server"))
        check_address("train.vllm_url", self.vllm_url, "http://localhost:8000")
        check_range("train.vllm_memory", self.vllm_memory, 0.01, 1)
        if self.episodes_per_step % self.updates_per_step:
            raise InputError(
                f"train.updates_per_step={self.updates_per_step} must divide a step's "
                f"{self.episodes_per_step} episodes (train.tasks_per_step times train.group_size)."
            )

    @property
    def episodes_per_step(self) -> int:
        return self.tasks_per_step * self.group_size
