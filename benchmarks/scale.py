"""Time and memory as the data grows: a corpus and ten times that corpus, and HotpotQA at its official size.

The text is generated: words drawn by Zipf's law, in passages and files of the real ones' sizes.
As in English, the commonest are stop words.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from processes import apart, peak_gb

from reflectgym.cli.main import QUIET
from reflectgym.cli.memory import keep_freed_memory
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.training import build_policy_trainer
from reflectgym.retrievers.text import STOP_WORDS

WORDS = 1_000_000
OFFICIAL = {"train": 90_447, "dev": 7_405}
OFFICIAL_PARAGRAPHS = 500_000
QUESTION_WORDS = 24  # so that a question shares a term with about a third of the passages, as real ones do
SEARCHES = 200


class Prose:
    def __init__(self):
        self.random = np.random.default_rng(0)
        letters = self.random.choice(list("etaoinshrdlucmfwypvbg"), (WORDS, 10))
        self.words = np.array(
            ["".join(word[: 2 + len(str(rank))]) for rank, word in enumerate(letters)], dtype=object
        )
        self.words[: len(STOP_WORDS)] = sorted(STOP_WORDS)

    def text(self, count):
        """Ranks that are uniform in their logarithm follow Zipf's law."""
        return " ".join(self.words[(WORDS ** self.random.random(count)).astype(int) - 1])


def write_hotpot(folder, sizes, paragraphs):
    prose = Prose()
    pages = [[f"{prose.text(2)} {n}", [f" {prose.text(26)}." for _ in range(4)]] for n in range(paragraphs)]
    folder.mkdir()
    used = 0
    for split, size in sizes.items():
        rows = []
        for number in range(size):
            context = [pages[(used + index) % paragraphs] for index in range(10)]
            used += 10
            question = f"{context[0][0]} and {context[1][0]} {prose.text(QUESTION_WORDS)}?"
            facts = [[title, 0] for title, _ in context[:2]]
            labels = {"answer": prose.text(2), "supporting_facts": facts, "level": "hard", "type": "bridge"}
            rows.append({"_id": f"{split}{number}", "question": question, "context": context, **labels})
        (folder / f"{split}.json").write_text(json.dumps(rows))


def write_dump(path, passages):
    prose = Prose()
    with path.open("w") as file:
        for number in range(passages):
            contents = f'"Page {number // 6}"\n{prose.text(100)}'
            file.write(json.dumps({"id": str(number), "contents": contents}) + "\n")


def open_env(settings):
    keep_freed_memory()
    start = time.perf_counter()
    env = build_env(load_config({"env.name": "hotpotqa", "profile": "cpu", **settings}), "train")
    env.with_split("dev")
    opened = time.perf_counter()
    for task in env.tasks[:SEARCHES]:
        env.pooled.search(task.question, 3)
    search_ms = 1000 * (time.perf_counter() - opened) / len(env.tasks[:SEARCHES])
    return {"seconds": opened - start, "search_ms": search_ms, "peak_gb": peak_gb()}


def ready_to_train(settings, launched):
    """All that `train.py` does before its first update: imports, data, model and demonstrations."""
    keep_freed_memory()
    build_policy_trainer(load_config({"env.name": "hotpotqa", "profile": "cpu", **settings}))
    return {"seconds": time.time() - launched, "peak_gb": peak_gb()}


def launch(data):
    return apart(ready_to_train, {"env.data": str(data)}, time.time())


def launch_again(data):
    """The median of five, since so short a time varies by half on a shared machine."""
    trials = sorted((launch(data) for _ in range(5)), key=lambda trial: trial["seconds"])
    return {**trials[2], "range": [trials[0]["seconds"], trials[-1]["seconds"]]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["corpus", "official"], help="corpus, official")
    parser.add_argument("--passages", type=int, default=1_000_000, help="of the larger corpus")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.update({**QUIET, **os.environ, "REFLECTGYM_CACHE": str(folder / "cache")})
        apart(write_hotpot, folder / "small", {"train": 600, "dev": 10}, 1000)
        if "corpus" in options.parts:
            for size in (options.passages // 10, options.passages):
                apart(write_dump, dump := folder / f"{size}.jsonl", size)
                settings = {"env.data": str(folder / "small"), "env.corpus": str(dump)}
                results[size] = {"first": apart(open_env, settings), "again": apart(open_env, settings)}
        if "official" in options.parts:
            apart(write_hotpot, folder / "official", OFFICIAL, OFFICIAL_PARAGRAPHS)
            # What any size costs: imports, the model, and playing the demonstrations.
            results["small"] = {"first": launch(folder / "small"), "again": launch_again(folder / "small")}
            results["official"] = {
                "train_file_mb": (folder / "official/train.json").stat().st_size / 1e6,
                "first": launch(folder / "official"),
                "again": launch_again(folder / "official"),
                "data_alone_again": apart(open_env, {"env.data": str(folder / "official")}),
            }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
