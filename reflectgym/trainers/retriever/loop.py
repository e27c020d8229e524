"""Fitting the joint retriever on fixed vectors, and then tuning the bonus that it adds to their scores."""

import math
from itertools import product
from statistics import fmean

import torch
from torch import Tensor

from reflectgym.evaluation.retrieval.scoring import CUTOFFS, score_ranking
from reflectgym.retrievers.trained import SAME_TOOL, SIMILAR_TOOL, DenseBranch
from reflectgym.trainers.retriever.examples import EncodedQueries, Examples
from reflectgym.trainers.retriever.model import JointModel, codebook_statistics
from reflectgym.trainers.retriever.optimise import Log, Stage, optimise
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.snapshots import Snapshots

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
    log: Log,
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
    queries = len(examples.train.vectors)
    epochs = max(settings.epochs, math.ceil(settings.min_steps / math.ceil(queries / settings.batch_size)))
    optimise(
        Stage("Training the retriever", queries, settings.batch_size, epochs, "algo.learning_rate"),
        lambda rows, generator: model.train()(examples.batch(rows, settings.negatives, generator)),
        torch.optim.AdamW(
            model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        ),
        model.state_dict,
        seed,
        lambda step, means: log(step, {**means, **_codebook_health(model, settings)}),
        snapshots,
    )
    settle(model, examples)
    return model


@torch.no_grad()
def settle(model: JointModel, examples: Examples) -> None:
    """Record the tools and queries that the model knows, as they are encoded now, and tune its bonus."""
    dense = model.eval().dense
    dense.known_tools = examples.tools[: examples.known].clone()
    dense.known_queries = examples.query_means()
    dense.known_learnt = dense.tool_encoder(dense.known_tools)
    if examples.tuning:
        tune_bonus(dense, examples.tuning, examples.tools)


@torch.no_grad()
def _codebook_health(model: JointModel, settings: RetrieverTraining) -> dict[str, float]:
    if not settings.generative_weight:
        return {}
    codes = model.eval().rqvae(model.dense.tool_encoder(model.dense.known_tools)).codes
    return codebook_statistics(codes, settings.codes)
