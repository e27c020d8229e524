"""Time and memory of loading a training mix of Search-R1's size, in FlashRAG's layout and in verl's.

The text is generated. As in the real mix, over half of the rows carry ten paragraphs and supporting facts.
"""

import argparse
import json
import os
import random
import tempfile
import time
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from processes import apart, peak_gb

HOTPOT_SHARE = 90_447 / 169_615
PAGES = 100_000


def flashrag_rows(count):
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshrdlu", k=5)) for _ in range(20_000)]

    def text(length):
        return " ".join(generator.choices(words, k=length))

    sentences = [text(24) for _ in range(5_000)]
    for number in range(count):
        row = {"id": f"train_{number}", "question": text(16), "golden_answers": [text(2), text(3)]}
        if number >= count * HOTPOT_SHARE:
            yield "nq", row | {"metadata": None}
            continue
        titles = [f"Page {generator.randrange(PAGES)}" for _ in range(10)]
        context = {"title": titles, "sentences": [generator.choices(sentences, k=4) for _ in titles]}
        facts = {"title": titles[:2], "sent_id": [0, 0]}
        yield "hotpotqa", row | {"metadata": {"supporting_facts": facts, "context": context}}


def verl_row(name, row):
    prompt = [{"role": "user", "content": "Search first. " * 40 + f"Question: {row['question']}"}]
    truth = {"ground_truth": {"target": row["golden_answers"]}}
    return row | {"data_source": name, "prompt": prompt, "reward_model": truth}


def write(folder, count):
    with (folder / "corpus.jsonl").open("w") as file:
        file.writelines(json.dumps({"contents": f"Page {n}\nWords {n}."}) + "\n" for n in range(PAGES))
    rows, writer = flashrag_rows(count), None
    with (folder / "train.jsonl").open("w") as file:
        while batch := list(islice(rows, 10_000)):
            file.writelines(json.dumps(row | {"data_source": name}) + "\n" for name, row in batch)
            table = pa.Table.from_pylist([verl_row(*one) for one in batch], writer and writer.schema)
            writer = writer or pyarrow.parquet.ParquetWriter(folder / "train.parquet", table.schema)
            writer.write_table(table)
    writer.close()


def load(file):
    """From before the imports, until the train split is ready. The first load also indexes the corpus."""
    wall, cpu = time.perf_counter(), time.process_time()
    from reflectgym.envs import make_env

    env = make_env("qa", data=file, corpus=file.with_name("corpus.jsonl"), hold_out=True)
    return {
        "file": file.name,
        "megabytes": round(file.stat().st_size / 1e6),
        "questions": sum(map(len, env.splits.values())),
        "seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "peak_gb": round(peak_gb(), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=170_000)
    count = parser.parse_args().questions
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["REFLECTGYM_CACHE"] = str(folder / "cache")
        apart(write, folder, count)
        for file in ("train.jsonl", "train.parquet"):
            print(json.dumps(apart(load, folder / file)), flush=True)


if __name__ == "__main__":
    main()
