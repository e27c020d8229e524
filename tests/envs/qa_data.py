"""Small sets of open-domain questions of our own, in the public layouts."""

import pyarrow as pa
import pyarrow.parquet

from reflectgym.envs.qa.sets import SEVEN, WITH_TRAIN
from tests.envs.suite_data import NAMES, write_lines


def passages():
    for name in NAMES:
        yield {"id": f"{name}1", "contents": f'"{name} Marsh"\n{name} Marsh was born in {name}ford.'}
        yield {"id": f"{name}2", "contents": f'"{name}ford"\n{name}ford lies on the river {name}water.'}


def flashrag_row(set_name, split, number):
    """Each set words its questions in its own way. The multi-hop ones have their supporting pages."""
    name = NAMES[number]
    row = {"id": f"{split}_{number}", "question": f"{set_name} asks which river runs by {name}ford"}
    row["golden_answers"] = [f"River {name}", f"{name}water"]
    pages = [f"{name} Marsh", f"{name}ford"]
    if set_name in ("hotpotqa", "2wikimultihopqa", "musique"):
        row["question"] = f"{set_name} asks: which river runs by the birthplace of {name} Marsh?"
        row["metadata"] = {"supporting_facts": {"title": [*pages, pages[0]], "sent_id": [0, 0, 1]}}
    if set_name == "musique":
        row["metadata"] = {"question_decomposition": [{"support_paragraph": {"title": t}} for t in pages]}
    return row


def write_qa(folder):
    """FlashRAG's folders of the seven sets, with a corpus beside them."""
    write_lines(folder / "corpus.jsonl", passages())
    for name, (_, split) in SEVEN.items():
        write_lines(folder / name / f"{split}.jsonl", (flashrag_row(name, split, n) for n in (10, 11)))
    for name in WITH_TRAIN:
        write_lines(folder / name / "train.jsonl", (flashrag_row(name, "train", n) for n in range(4)))
    return folder


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = dict.fromkeys(name for row in rows for name in row)
    pyarrow.parquet.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), path)
    return path
