"""Training the transformer too under the joint loss, while its vectors are held near where they started."""

from dataclasses import replace

import torch
from torch import Tensor

from reflectgym.trainers.retriever.examples import EncodedQueries, Examples
from reflectgym.trainers.retriever.loop import settle
from reflectgym.trainers.retriever.model import JointModel
from reflectgym.trainers.retriever.optimise import Log, Stage, optimise
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.retriever.top_layers import TopLayers
from reflectgym.trainers.snapshots import Snapshots

HEAD_RATE_SHARE = 0.2  # of their first learning rate, since the networks on top are fitted already


class EndToEnd:
    """The joint model on top of a transformer that learns too.

    To encode every tool in each update would cost far more than the queries do. So a few are encoded,
    and the rest take their last vectors from a memory bank.
    """

    def __init__(
        self, encoder: TopLayers, joint: JointModel, examples: Examples, settings: RetrieverTraining
    ) -> None:
        self.encoder, self.joint, self.examples, self.settings = encoder, joint, examples, settings
        self.lora = encoder.add_lora(settings.lora_rank)
        self.bank = examples.tools.clone()

    def losses(self, rows: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """The joint losses of these train queries, with the anchor's added."""
        examples, encode = self.examples, self.encoder.with_gradient
        start = examples.batch(rows, self.settings.negatives, generator)
        places = self._tools_to_encode(start.gold, generator)
        fresh = start.columns[places]
        queries = encode([examples.train.texts[row] for row in rows.tolist()], "query", examples.general)
        tools = encode([examples.tool_texts[row] for row in fresh.tolist()], "document", examples.general)
        self.bank[fresh] = tools.detach()
        all_tools = self.bank[start.columns].index_copy(0, places, tools)
        losses = self.joint.train()(start._replace(queries=queries, tools=all_tools))
        anchor = _distance(queries, start.queries) + _distance(tools, start.tools[places])
        return {**losses, "loss": losses["loss"] + self.settings.anchor_weight * anchor, "anchor": anchor}

    def weights(self) -> dict[str, Tensor]:
        """Every tensor that an update changes."""
        return {**self.joint.state_dict(), **self.lora, "bank": self.bank}

    def _tools_to_encode(self, gold: Tensor, generator: torch.Generator) -> Tensor:
        """Half are gold in the batch. The rest are not, so that tools with no query are anchored too."""
        order = torch.randperm(gold.shape[1], generator=generator)
        is_gold, count = gold.any(0)[order], self.settings.lora_tools
        others = order[~is_gold][: count // 2]
        return torch.cat([order[is_gold][: count - len(others)], others])


def _distance(vectors: Tensor, anchors: Tensor) -> Tensor:
    """The mean cosine distance between unit vectors."""
    return 1 - (vectors * anchors).sum(-1).mean()


def tune_transformer(
    encoder: TopLayers,
    joint: JointModel,
    examples: Examples,
    settings: RetrieverTraining,
    seed: int,
    log: Log,
    snapshots: Snapshots | None = None,
) -> Examples:
    """Train an encoder's top layers and the joint model together, in place.

    Args:
        encoder: The starting encoder.
        joint: The model on top of it, already fitted. An untrained one has no codewords worth predicting.
        examples: The queries and tools, as the starting encoder sees them. Those vectors are the anchors.
        settings: The `algo.KEY=` settings.
        seed: The seed of the LoRA and of the batches.
        log: Called now and then with the update's number and the mean losses.
        snapshots: Where progress is saved. Training goes on from the last snapshot there.

    Returns:
        The examples as the trained encoder sees them.

    Raises:
        InputError: The loss is not finite.
    """
    torch.manual_seed(seed)
    model = EndToEnd(encoder, joint, examples, settings)
    groups = [
        {"params": list(joint.parameters()), "lr": settings.learning_rate * HEAD_RATE_SHARE},
        {"params": list(model.lora.values()), "lr": settings.lora_learning_rate},
    ]
    stage = Stage(
        "Training the transformer",
        len(examples.train.texts),
        settings.lora_batch_size,
        settings.lora_epochs,
        "algo.lora_learning_rate",
    )
    optimiser = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    optimise(stage, model.losses, optimiser, model.weights, seed, log, snapshots)
    encoder.merge_lora()

    def encoded(queries: EncodedQueries) -> EncodedQueries:
        return replace(queries, vectors=encoder.pooled(queries.texts, "query", examples.general))

    tuned = replace(
        examples,
        train=encoded(examples.train),
        tuning=examples.tuning and encoded(examples.tuning),
        tools=encoder.pooled(examples.tool_texts, "document", examples.general),
    )
    settle(joint, tuned)
    return tuned
