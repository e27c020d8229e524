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
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reflectgym.envs.toolworld import ToolWorld
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.evaluation.retrieval.data import Query, RetrievalData, from_tasks
from reflectgym.evaluation.retrieval.layouts import load_retrieval_data, toolbench_id
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.io.files import write_atomically
from reflectgym.retrievers import RetrieverSettings
from reflectgym.retrievers.base import DEFAULT_ENCODER
from reflectgym.retrievers.dense import DenseRetriever, VectorIndex
from reflectgym.retrievers.encoder import Encoder
from reflectgym.retrievers.trained import load_encoder
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.retriever.end_to_end import tune_transformer
from reflectgym.trainers.retriever.examples import EncodedQueries, Examples, encode_examples, hold_out
from reflectgym.trainers.retriever.loop import fit, score_encoded
from reflectgym.trainers.retriever.model import JointModel
from reflectgym.trainers.retriever.run import RetrieverTrainer
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.retriever.top_layers import TopLayers

POOL_SIZE = 50_000
ABLATION_QUERIES = 6000
SEEDS = (0, 1, 2)
GENERATIVE_WEIGHTS = (0.0, 0.1, 1.0)


def train(data: Path, out: Path) -> dict[str, Any]:
    """Train on ToolLens with the default recipe. The time includes scoring the test split."""
    started, settings = time.process_time(), RetrieverTraining()
    run = RunFolder.create(out / "run", {"algo": asdict(settings)})
    with Tracker(run, mode="disabled") as tracker:
        trainer = RetrieverTrainer(load_retrieval_data(data / "toollens"), settings, DEFAULT_ENCODER)
        trained = trainer.train(tracker)
    results = with_origin(trained.results, Origin({}, training=trained.record))
    run.write_results(results)
    return {"minutes of CPU": (time.process_time() - started) / 60, **headline(results)}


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
    """Each generative weight, with the transformer frozen and then with a LoRA. No test query is read.

    Each run's scores are kept in OUT/ablation/, so a stopped study goes on from there.
    """
    toollens, seal = load_retrieval_data(data / "toollens"), load_retrieval_data(data / "seal_tools")
    splits = hold_out("train", random.Random(0).sample(toollens.split("train"), ABLATION_QUERIES), 0.15, 0.1)
    other_pool = {name: seal.tools[name] for query in seal.split("dev") for name in query.gold}
    validation = {
        "seen tools": (toollens.tools, [q for q in splits.test if not q.needed & splits.hidden_tools]),
        "an unseen tool": (toollens.tools, [q for q in splits.test if q.needed & splits.hidden_tools]),
        "another pool": (other_pool, seal.split("dev")),
    }
    files = {
        (weight, seed): out / "ablation" / f"weight-{weight}-seed-{seed}.json"
        for seed, weight in product(SEEDS, GENERATIVE_WEIGHTS)
    }
    if left := {run: file for run, file in files.items() if not file.exists()}:
        (out / "ablation").mkdir(exist_ok=True)
        start = TopLayers(DEFAULT_ENCODER, RetrieverTraining.lora_layers)
        examples = encode_examples(
            start, toollens.tools, splits.train, splits.hidden_tools, len(toollens.tools)
        )
        untuned = encode_validation(start, examples, validation)
        for (weight, seed), file in left.items():
            settings = RetrieverTraining(generative_weight=weight, lora_epochs=1)
            model = fit(examples, settings, seed, lambda step, metrics: None)
            scores = {"frozen": validation_scores(model, untuned)}
            encoder = TopLayers(DEFAULT_ENCODER, settings.lora_layers, start.kept)
            tuned = tune_transformer(encoder, model, examples, settings, seed, lambda step, metrics: None)
            scores["lora"] = validation_scores(model, encode_validation(encoder, tuned, validation))
            write_atomically(file, json.dumps(scores))
    figures: dict[str, Any] = {
        "queries": {"train": len(splits.train), **{name: len(each) for name, (_, each) in validation.items()}}
    }
    for transformer, weight, name in product(("frozen", "lora"), GENERATIVE_WEIGHTS, [*validation, "mean"]):
        values = [json.loads(files[weight, seed].read_text())[transformer][name] for seed in SEEDS]
        spread = {"mean": statistics.fmean(values), "sd": statistics.stdev(values), "seeds": values}
        figures[f"{transformer}, generative_weight={weight}: ndcg@5 {name}"] = spread
    return figures


def encode_validation(
    encoder: Encoder, examples: Examples, sets: dict[str, tuple[dict[str, str], list[Query]]]
) -> dict[str, tuple[EncodedQueries, torch.Tensor]]:
    """Each set's queries and pool. The tools of `examples` are encoded already."""
    vectors, encoded = dict(zip(examples.tool_texts, examples.tools, strict=True)), {}
    for name, (pool, queries) in sets.items():
        if new := [text for text in pool.values() if text not in vectors]:
            vectors.update(zip(new, encoder.pooled(new, "document", examples.general), strict=True))
        rows, texts = {tool: row for row, tool in enumerate(pool)}, [query.text for query in queries]
        gold = [torch.tensor([rows[tool] for tool in query.gold]) for query in queries]
        own = encoder.pooled(texts, "query", examples.general)
        tools = torch.stack([vectors[text] for text in pool.values()])
        encoded[name] = EncodedQueries(texts, own, encoder.tokens(texts, "query"), gold), tools
    return encoded


def validation_scores(
    model: JointModel, sets: dict[str, tuple[EncodedQueries, torch.Tensor]]
) -> dict[str, float]:
    scores = {
        name: statistics.fmean(row["ndcg@5"] for row in score_encoded(model.dense, *encoded))
        for name, encoded in sets.items()
    }
    return {**scores, "mean": statistics.fmean(scores.values())}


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
