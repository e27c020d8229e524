"""The loop of updates that both stages of a retriever's training run, with its logging and its snapshots."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from reflectgym.errors import InputError
from reflectgym.evaluation.statistics import to_columns
from reflectgym.progress import progress
from reflectgym.trainers.snapshots import Snapshots

LOG_EVERY_STEPS = 20
WARMUP_SHARE = 0.1  # the share of the updates over which the learning rate rises

Log = Callable[[int, Mapping[str, float]], None]


@dataclass(frozen=True)
class Stage:
    """How long a stage of training is, and what messages call it."""

    title: str
    queries: int
    batch_size: int
    epochs: int
    rate_key: str  # the setting to lower if training diverges


def optimise(
    stage: Stage,
    losses_of: Callable[[Tensor, torch.Generator], dict[str, Tensor]],
    optimiser: torch.optim.Optimizer,
    weights: Callable[[], Mapping[str, Tensor]],
    seed: int,
    log: Log,
    snapshots: Snapshots | None,
) -> None:
    """Make a stage's updates, or those that its last snapshot lacks.

    Args:
        stage: The number of queries, of epochs and so on.
        losses_of: Computes the losses of some queries, by their rows. The total is under `loss`.
        optimiser: It has the peak learning rates.
        weights: Returns every tensor that an update changes, by name.
        seed: The seed of the batches.
        log: Called now and then with the update's number and the mean losses.
        snapshots: Where progress is saved, after each epoch.

    Raises:
        InputError: The loss is not finite.
    """
    # Batches have their own generator, so they are the same with and without the generative branch.
    generator = torch.Generator().manual_seed(seed)
    steps_an_epoch = math.ceil(stage.queries / stage.batch_size)
    steps = stage.epochs * steps_an_epoch
    schedule = get_linear_schedule_with_warmup(optimiser, int(WARMUP_SHARE * steps), steps)
    step, recent = 0, list[dict[str, float]]()
    if last := snapshots and snapshots.last:
        last.restore(weights())
        last.restore_optimiser(optimiser, schedule)
        torch.set_rng_state(last.tensors["random/torch"])
        generator.set_state(last.tensors["random/batches"])
        step, recent = last.step, last.notes["recent"]
    with progress(stage.title, steps) as advance:
        advance(step)
        while step < steps:
            for rows in torch.randperm(stage.queries, generator=generator).tensor_split(steps_an_epoch):
                step += 1
                losses = losses_of(rows, generator)
                if not losses["loss"].isfinite():
                    raise InputError(f"The loss is not finite at step {step}. Lower {stage.rate_key}.")
                optimiser.zero_grad()
                losses["loss"].backward()
                optimiser.step()
                schedule.step()
                recent.append({name: value.item() for name, value in losses.items()})
                advance(detail=f"loss {recent[-1]['loss']:.3f}")
                if step % LOG_EVERY_STEPS == 0 or step == steps:
                    log(step, {name: sum(each) / len(each) for name, each in to_columns(recent).items()})
                    recent.clear()
            if snapshots:
                randomness = {"random/torch": torch.get_rng_state(), "random/batches": generator.get_state()}
                state = {**weights(), **randomness}
                snapshots.offer(step, state, optimiser, {"recent": recent}, final=step == steps)
