"""The figures of docs/results/retrieval.md.

python benchmarks/retrieval.py PART DATA OUT

DATA holds toollens/, stabletoolbench/ and seal_tools/.
`train` writes the run that `quality` and `latency` read.
"""

import argparse
import json
import random
import re
import statistics
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reflectgym.envs.toolworld import ToolWorld
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.evaluation.retrieval.data import RetrievalData, from_tasks
from reflectgym.evaluation.retrieval.layouts import load_retrieval_data, toolbench_id
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.retrievers import RetrieverSettings
from reflectgym.retrievers.base import DEFAULT_ENCODER
from reflectgym.retrievers.dense import DenseRetriever, VectorIndex
from reflectgym.retrievers.trained import load_encoder
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.retriever.examples import EncodedQueries, encode_examples, hold_out
from reflectgym.trainers.retriever.loop import fit, score_encoded
from reflectgym.trainers.retriever.run import RetrieverTrainer
from reflectgym.trainers.retriever.settings import RetrieverTraining

POOL_SIZE = 50_000
ABLATION_QUERIES = 6000
SEEDS = (0, 1, 2)


def train(data: Path, out: Path) -> dict[str, Any]:
    """Train on ToolLens with the default recipe. The time includes scoring the test split."""
    started, settings = time.monotonic(), RetrieverTraining()
    run = RunFolder.create(out / "run", {"algo": asdict(settings)})
    with Tracker(run, mode="disabled") as tracker:
        trainer = RetrieverTrainer(load_retrieval_data(data / "toollens"), settings, DEFAULT_ENCODER)
        trained = trainer.train(tracker)
    results = with_origin(trained.results, Origin({}, training=trained.record))
    run.write_results(results)
    return {"minutes": (time.monotonic() - started) / 60, **headline(results)}


def quality(data: Path, out: Path) -> dict[str, Any]:
    toollens = load_retrieval_data(data / "toollens")
    unseen = without_tools_of(toollens, load_retrieval_data(data / "stabletoolbench"))
    run = str(out / "run")
    retrievers = {
        "bm25": RetrieverSettings("bm25"),
        "bm25 + subquestions": RetrieverSettings("bm25", subquestions=True),
        "untrained dense": RetrieverSettings("dense"),
        "untrained fused + subquestions": RetrieverSettings("fused", subquestions=True),
        "trained dense": RetrieverSettings("dense", run),
        "trained fused": RetrieverSettings("fused", run),
        "trained fused + subquestions": RetrieverSettings("fused", run, subquestions=True),
    }
    return {
        f"{name}: {label}": headline(evaluate_retrieval(queries, settings))
        for name, queries in {"StableToolBench unseen": unseen, "ToolLens": toollens}.items()
        for label, settings in retrievers.items()
    }


def without_tools_of(toollens: RetrievalData, toolbench: RetrievalData) -> RetrievalData:
    """The whole pool, and the queries of which no gold API is in ToolLens."""
    names = re.compile(r"tool_name:(.*?), api_name:(.*?), api_description:", re.DOTALL)
    seen = {toolbench_id(*names.findall(text)[0]) for text in toollens.tools.values()}
    return replace(
        toolbench, queries={"unseen": [q for q in toolbench.split("all") if seen.isdisjoint(q.gold)]}
    )


def headline(results: dict[str, Any]) -> dict[str, Any]:
    metrics = {name: results["metrics"][name] for name in ("ndcg@5", "recall@5", "complete@5")}
    return {"n": results["n"], **metrics, "ndcg@5 interval": results["intervals"]["ndcg@5"]}


def ablation(data: Path, out: Path) -> dict[str, Any]:
    """Joint against dense-only training, on a slice of ToolLens's train split that holds out tools too."""
    toollens, encoder = load_retrieval_data(data / "toollens"), load_encoder(DEFAULT_ENCODER)
    splits = hold_out("train", random.Random(0).sample(toollens.split("train"), ABLATION_QUERIES), 0.15, 0.1)
    examples = encode_examples(
        encoder, toollens.tools, splits.train, splits.hidden_tools, len(toollens.tools)
    )
    tools = encoder.pooled(list(toollens.tools.values()), "document", examples.general)
    rows = {name: row for row, name in enumerate(toollens.tools)}
    texts = [query.text for query in splits.test]
    held_out = EncodedQueries(
        encoder.pooled(texts, "query", examples.general),
        encoder.tokens(texts, "query"),
        [torch.tensor([rows[name] for name in query.gold]) for query in splits.test],
    )
    unseen = np.array([bool(query.needed & splits.hidden_tools) for query in splits.test])
    figures: dict[str, Any] = {
        "queries": {"train": len(splits.train), "seen": int((~unseen).sum()), "unseen": int(unseen.sum())}
    }
    for weight in (0.0, 0.1, 1.0):
        runs = []
        for seed in SEEDS:
            model = fit(
                examples, RetrieverTraining(generative_weight=weight), seed, lambda step, metrics: None
            )
            ndcg = np.array([row["ndcg@5"] for row in score_encoded(model.dense, held_out, tools)])
            runs.append((ndcg[~unseen].mean(), ndcg[unseen].mean()))
        for name, values in zip(("seen", "unseen"), zip(*runs, strict=True), strict=True):
            spread = {"mean": statistics.fmean(values), "sd": statistics.stdev(values), "seeds": values}
            figures[f"generative_weight={weight}: ndcg@5 {name}"] = spread
    return figures


def toolworld(size: int) -> RetrievalData:
    envs = {split: ToolWorld(split=split, tools=size) for split in ("train", "test")}
    tools = [tool.spec for tool in envs["train"].shared_tools()]
    return from_tasks(tools, {split: env.tasks for split, env in envs.items()})


def latency(data: Path, out: Path) -> dict[str, Any]:
    """Three data sets' tools, filled up with ToolWorld's near-duplicates, which are hard to tell apart."""
    sets = {name: load_retrieval_data(data / name) for name in ("toollens", "stabletoolbench", "seal_tools")}
    sets["toolworld"] = toolworld(POOL_SIZE - sum(len(each.tools) for each in sets.values()))
    encoder = load_encoder(str(out / "run"))
    vectors = np.concatenate(
        [DenseRetriever(encoder, each.tools, "exact").index.vectors for each in sets.values()]
    )
    ids = [str(row) for row in range(len(vectors))]
    started = time.monotonic()
    indexes = {kind: VectorIndex.build(ids, vectors, kind) for kind in ("auto", "exact")}
    figures: dict[str, Any] = {
        "pool": {"shape": vectors.shape, "seconds to index": time.monotonic() - started}
    }
    for name, each in sets.items():
        texts = [
            query.text for query in random.Random(0).sample(each.split(each.test_split() or "train"), 200)
        ]
        queries = encoder.encode(texts, "query")
        (found, fast), (wanted, slow) = (timed_search(index, queries) for index in indexes.values())
        figures[name] = {
            "share of exact top 10": statistics.fmean(
                len(a & b) / 10 for a, b in zip(found, wanted, strict=True)
            ),
            "median ms": statistics.median(fast),
            "95th percentile ms": np.quantile(fast, 0.95),
            "exact median ms": statistics.median(slow),
        }
    return figures


def timed_search(index: VectorIndex, queries: np.ndarray) -> tuple[list[set[str]], list[float]]:
    found, milliseconds = [], []
    for query in queries:
        started = time.perf_counter()
        hits = index.search(query, 10)
        milliseconds.append(1000 * (time.perf_counter() - started))
        found.append({hit.id for hit in hits})
    return found, milliseconds


PARTS = {part.__name__: part for part in (train, quality, ablation, latency)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    measured = PARTS[arguments.part](arguments.data, arguments.out)
    (arguments.out / f"{arguments.part}.json").write_text(json.dumps(measured, indent=2) + "\n")
    for key, value in measured.items():
        print(f"{key}: {json.dumps(value)}")
