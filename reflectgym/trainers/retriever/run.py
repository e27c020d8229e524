"""A retriever's training run: encode, fit, save, and score what was saved.

Torch is imported only once a trainer is made.
"""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import cast

from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval.data import RetrievalData, queries_fingerprint
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.retrievers import RetrieverSettings
from reflectgym.storage.results import TrainingRecord
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.base import Trained
from reflectgym.trainers.retriever.settings import RetrieverTraining

LORA_PHASE = "retriever_lora"


@dataclass
class RetrieverTrainer:
    """Trains the two encoders, and scores the `dense` retriever on queries that training didn't see.

    Args:
        data: The tools, and the queries by split.
        settings: The `algo.KEY=` settings.
        encoder: The name or the folder of the encoder to start from.
        seed: The seed of the new weights and of the batches.

    Raises:
        InputError: No query is left to train on, or the encoder is a trained retriever already.
    """

    data: RetrievalData
    settings: RetrieverTraining
    encoder: str
    seed: int = 0

    def __post_init__(self) -> None:
        from reflectgym.retrievers.trained import TrainedEncoder, load_encoder
        from reflectgym.trainers.retriever.examples import choose_splits

        self.splits = choose_splits(self.data, self.settings)
        self.base = load_encoder(self.encoder)
        if isinstance(self.base, TrainedEncoder):
            raise InputError(
                f"{self.encoder} is a trained retriever. Start from a plain encoder, on all of your data."
            )

    @property
    def summary(self) -> str:
        """What it will train on and be scored on."""
        splits = self.splits
        copies = f" {splits.left_out} train queries also stand there, and are left out."
        return (
            f"Training on {len(splits.train)} queries of split {splits.train_name}, "
            f"over {len(self.data.tools)} tools. "
            f"Results will be on the {len(splits.test)} queries of split {splits.test_name}."
            f"{copies if splits.left_out else ''}"
        )

    def train(self, tracker: Tracker) -> Trained:
        """Train, and save the retriever in the tracker's run folder.

        Args:
            tracker: Where metrics and snapshots go. Training goes on from any snapshot there.

        Returns:
            The scores on the held-out queries, and a record of the training.
        """
        from reflectgym.retrievers.trained import FORMAT, save_encoder
        from reflectgym.trainers.retriever.end_to_end import tune_transformer
        from reflectgym.trainers.retriever.examples import encode_examples, set_aside
        from reflectgym.trainers.retriever.loop import fit
        from reflectgym.trainers.retriever.top_layers import TopLayers
        from reflectgym.trainers.snapshots import Snapshots

        data, settings, splits, base, run = self.data, self.settings, self.splits, self.base, tracker.run
        run.record_trained((query.id, query.key) for query in splits.train)
        tracker.saves.pin(
            "training", [queries_fingerprint(splits.train), *data.tools.items(), base.fingerprint, FORMAT]
        )
        # Retrievers share the starting encoder, so only a copy may learn.
        encoder = TopLayers(self.encoder, settings.lora_layers) if settings.lora_epochs else base
        examples = encode_examples(
            encoder, data.tools, splits.train, splits.hidden_tools, settings.max_distractors
        )
        snapshots = Snapshots(tracker.saves, "retriever")
        model = fit(examples, settings, self.seed, partial(tracker.log, "retriever"), snapshots)
        if isinstance(encoder, TopLayers):
            log, snapshots = partial(tracker.log, LORA_PHASE), Snapshots(tracker.saves, LORA_PHASE)
            tune_transformer(encoder, model, examples, settings, self.seed, log, snapshots)
        save_encoder(run.path, encoder, examples.general, model.dense)

        fitted, _ = set_aside(splits.train)
        results = evaluate_retrieval(
            replace(data, queries={splits.test_name: splits.test}),
            RetrieverSettings(name="dense", model=str(run.path)),
            splits.test_name,
            seen_tools=set().union(*(query.needed for query in fitted)),
        )
        tracker.log("eval", 0, results["metrics"])
        record = {
            **asdict(settings),
            "train_split": splits.train_name,
            "train_queries": len(splits.train),
            "train_fingerprint": queries_fingerprint(splits.train),
            "train_queries_left_out": splits.left_out,
            "encoder": base.name,
            "encoder_fingerprint": base.fingerprint,
            "seed": self.seed,
            "bonus_strength": model.dense.strength.item(),
            "bonus_tool_span": [round(cosine, 2) for cosine in model.dense.tool_span.tolist()],
        }
        return Trained(results, cast(TrainingRecord, record))
