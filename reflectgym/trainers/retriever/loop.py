"""Fitting the joint retriever, and then tuning the bonus that it adds to the frozen encoder's scores."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from statistics import fmean

import torch
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval.scoring import CUTOFFS, score_ranking
from reflectgym.evaluation.statistics import to_columns
from reflectgym.progress import progress
from reflectgym.retrievers.trained import SAME_TOOL, SIMILAR_TOOL, DenseBranch
from reflectgym.trainers.retriever.examples import EncodedQueries, Examples
from reflectgym.trainers.retriever.model import JointModel, codebook_statistics
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.snapshots import Snapshots

LOG_EVERY_STEPS = 20
WARMUP_SHARE = 0.1  # the share of the updates over which the learning rate rises
STRENGTHS = (0.0, 0.125, 0.25, 0.5, 1.0)  # the bonus's strengths that tuning chooses among


def tune_bonus(dense: DenseBranch, queries: EncodedQueries, tools: Tensor) -> None:
    """Set the bonus's strength, and which tools get it. Of equally good choices the more cautious wins."""

    def apply(choice: tuple[tuple[float, float], float]) -> None:
        dense.tool_span, dense.strength = map(torch.tensor, choice)

    def quality(choice: tuple[tuple[float, float], float]) -> float:
        apply(choice)
        return fmean(row["ndcg@5"] for row in score_encoded(dense, queries, tools))

    apply(max(product((SAME_TOOL, SIMILAR_TOOL), STRENGTHS), key=quality))


@torch.no_grad()
def score_encoded(dense: DenseBranch, queries: EncodedQueries, tools: Tensor) -> list[dict[str, float]]:
    """Rank the tools for each query, and return each query's retrieval metrics."""
    scores = dense.query_vectors(queries.vectors, queries.tokens) @ dense.tool_vectors(tools).T
    rankings = scores.topk(min(max(CUTOFFS), len(tools))).indices.tolist()
    return [
        score_ranking(list(map(str, ranking)), {str(row): 1 for row in gold.tolist()})
        for ranking, gold in zip(rankings, queries.gold, strict=True)
    ]


def new_model(examples: Examples, settings: RetrieverTraining) -> JointModel:
    """Build an untrained model for these examples."""
    dense = DenseBranch(examples.general.width, len(examples.general.words), examples.known)
    dense.known_tools = examples.tools[: examples.known].clone()
    dense.known_queries = examples.query_means()
    return JointModel(
        dense,
        temperature=settings.temperature,
        calibration_weight=settings.calibration_weight,
        generative_weight=settings.generative_weight,
        levels=settings.levels,
        codes=settings.codes,
    )


def fit(
    examples: Examples,
    settings: RetrieverTraining,
    seed: int,
    log: Callable[[int, Mapping[str, float]], None],
    snapshots: Snapshots | None = None,
) -> JointModel:
    """Train a joint model, and tune its bonus if the examples have queries for that.

    Args:
        examples: The encoded queries and tools.
        settings: The `algo.KEY=` settings.
        seed: The seed of the new weights and of the batches.
        log: Called now and then with the update's number and the mean losses.
        snapshots: Where progress is saved. Training goes on from the last snapshot there.

    Returns:
        The trained model.

    Raises:
        InputError: The loss is not finite.
    """
    torch.manual_seed(seed)
    model = new_model(examples, settings)
    # Batches have their own generator, so they are the same with and without the generative branch.
    generator = torch.Generator().manual_seed(seed)
    steps_an_epoch = math.ceil(len(examples.train.vectors) / settings.batch_size)
    epochs = max(settings.epochs, math.ceil(settings.min_steps / steps_an_epoch))
    steps = epochs * steps_an_epoch
    optimiser = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    schedule = get_linear_schedule_with_warmup(optimiser, int(WARMUP_SHARE * steps), steps)

    def state() -> dict[str, torch.Tensor]:
        return {
            **model.state_dict(),
            "random/torch": torch.get_rng_state(),
            "random/batches": generator.get_state(),
        }

    step, recent = 0, list[dict[str, float]]()
    if last := snapshots and snapshots.last:
        last.restore(model.state_dict())
        last.restore_optimiser(optimiser, schedule)
        torch.set_rng_state(last.tensors["random/torch"])
        generator.set_state(last.tensors["random/batches"])
        step, recent = last.step, last.notes["recent"]
    with progress("Training the retriever", steps) as advance:
        advance(step)
        while step < steps:
            for rows in torch.randperm(len(examples.train.vectors), generator=generator).tensor_split(
                steps_an_epoch
            ):
                step += 1
                losses = model.train()(examples.batch(rows, settings.negatives, generator))
                if not losses["loss"].isfinite():
                    raise InputError(f"The loss is not finite at step {step}. Lower algo.learning_rate.")
                optimiser.zero_grad()
                losses["loss"].backward()
                optimiser.step()
                schedule.step()
                recent.append({name: value.item() for name, value in losses.items()})
                advance(detail=f"loss {recent[-1]['loss']:.3f}")
                if step % LOG_EVERY_STEPS == 0 or step == steps:
                    means = {name: sum(values) / len(values) for name, values in to_columns(recent).items()}
                    log(step, {**means, **_codebook_health(model, settings)})
                    recent.clear()
            if snapshots:
                snapshots.offer(step, state(), optimiser, {"recent": recent}, final=step == steps)
    with torch.no_grad():
        model.dense.known_learnt = model.eval().dense.tool_encoder(model.dense.known_tools)
    if examples.tuning:
        tune_bonus(model.dense, examples.tuning, examples.tools)
    return model


@torch.no_grad()
def _codebook_health(model: JointModel, settings: RetrieverTraining) -> dict[str, float]:
    if not settings.generative_weight:
        return {}
    codes = model.eval().rqvae(model.dense.tool_encoder(model.dense.known_tools)).codes
    return codebook_statistics(codes, settings.codes)
