"""A retriever's training run: encode, fit, save, and score what was saved."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval import evaluate_retrieval
from reflectgym.evaluation.retrieval_data import RetrievalData, queries_fingerprint
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.evaluation.tracking import Tracker
from reflectgym.progress import note
from reflectgym.retrievers import RetrieverSettings
from reflectgym.trainers.retriever_settings import RetrieverTraining
from reflectgym.trainers.retriever_splits import choose_splits, set_aside

__all__ = ["RetrieverTraining", "check_training", "train_retriever"]


def check_training(data: RetrievalData, settings: RetrieverTraining, encoder: str) -> None:
    """Raise what is wrong with the input, before a run folder is made."""
    from reflectgym.retrievers.checkpoint import TrainedEncoder, load_encoder

    settings.check()
    choose_splits(data, settings)
    if isinstance(load_encoder(encoder), TrainedEncoder):
        raise InputError(
            f"{encoder} is a trained retriever. Start from a plain encoder, on all of your data."
        )


def train_retriever(
    data: RetrievalData,
    settings: RetrieverTraining,
    encoder: str,
    seed: int,
    run: RunFolder,
    tracker: Tracker,
) -> dict[str, Any]:
    """Train into `run`. Returns the `dense` retriever's results on queries that training didn't see."""
    # Here, so that the command line can read the settings without importing torch.
    from reflectgym.retrievers.checkpoint import load_encoder, save_encoder
    from reflectgym.trainers.retriever_examples import encode_examples
    from reflectgym.trainers.retriever_loop import fit
    from reflectgym.trainers.snapshots import Snapshots

    check_training(data, settings, encoder)
    splits = choose_splits(data, settings)
    note(
        f"Training on {len(splits.train)} queries of split {splits.train_name}, "
        f"over {len(data.tools)} tools. "
        f"Results will be on the {len(splits.test)} queries of split {splits.test_name}."
    )
    if splits.left_out:
        note(f"{splits.left_out} train queries also stand in that split, and are left out of training.")
    run.record_trained({query.id: query.key for query in splits.train})
    base = load_encoder(encoder)
    tracker.saves.pin("training", [queries_fingerprint(splits.train), *data.tools.items(), base.fingerprint])
    examples = encode_examples(base, data.tools, splits.train, splits.hidden_tools, settings.max_distractors)
    model = fit(
        examples, settings, seed, partial(tracker.log, "retriever"), Snapshots(tracker.saves, "retriever")
    )
    save_encoder(run.path, base, examples.general, model.dense)

    fitted, _ = set_aside(splits.train)
    known = set().union(*(query.needed for query in fitted))
    results = evaluate_retrieval(
        replace(data, queries={splits.test_name: splits.test}),
        RetrieverSettings(name="dense", model=str(run.path)),
        splits.test_name,
        seen_tools=known,
    )
    results["protocol"]["training"] = {
        **asdict(settings),
        "train_split": splits.train_name,
        "train_queries": len(splits.train),
        "train_fingerprint": queries_fingerprint(splits.train),
        "train_queries_left_out": splits.left_out,
        "encoder": base.name,
        "encoder_fingerprint": base.fingerprint,
        "seed": seed,
        "bonus_strength": model.dense.strength.item(),
        "bonus_tool_span": [round(cosine, 2) for cosine in model.dense.tool_span.tolist()],
    }
    tracker.log("eval", 0, results["metrics"])
    return results
