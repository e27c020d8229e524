"""Readers for the layouts of BEIR, StableToolBench and Seal-Tools."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval.data import Query, RetrievalData
from reflectgym.io.copies import refuse_copies
from reflectgym.io.files import RECORD_SUFFIXES, is_hidden, read_records, read_text, suffix_of
from reflectgym.progress import warn
from reflectgym.retrievers import tool_text

QRELS_COLUMNS = ["query-id", "corpus-id", "score"]
NOT_DATA = ("", ".md", ".py", ".ipynb", ".sh", ".log", ".pdf", ".png", ".zip")
SEAL_SPLITS = ("train", "dev", "test_in_domain", "test_out_domain")


def load_retrieval_data(path: Path | str) -> RetrievalData:
    """Read a folder in the layout of BEIR, StableToolBench or Seal-Tools."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give data= the folder that holds the data set's files.")
    files = _files(folder, RECORD_SUFFIXES)
    if "corpus" in files:
        _name_the_rest(folder, [files.get("corpus"), files.get("queries")])
        return _read_beir(folder, files)
    if "tool" in files:
        _refuse_the_rest(folder, [files.get(name) for name in ("tool", *SEAL_SPLITS)], ", ".join(SEAL_SPLITS))
        return _read_seal_tools(folder, files)
    if groups := {name: path for name, path in files.items() if name[:3] in ("g1_", "g2_", "g3_")}:
        _refuse_the_rest(folder, groups.values(), "G1_NAME, G2_NAME or G3_NAME")
        return _read_toolbench(folder, groups)
    raise InputError(
        f"{folder} holds no retrieval data. It needs the layout of BEIR (corpus.jsonl, queries.jsonl, "
        "qrels/SPLIT.tsv), StableToolBench (G1_instruction.json, ...) "
        "or Seal-Tools (tool.jsonl, dev.jsonl, ...)."
    )


def _files(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in _visible_files(folder):
        if suffix_of(path) in suffixes:
            name = Path(path.name.lower().removesuffix(".gz")).stem
            if name in found:
                raise InputError(f"{folder} holds both {found[name].name} and {path.name}. Keep one.")
            found[name] = path
    return found


def _visible_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if path.is_file() and not is_hidden(path.name)]


def _unread(folder: Path, read: Collection[Path | None]) -> str:
    """The names of the files that are not read, and are no licence, documentation or code."""
    files = (path for path in _visible_files(folder) if _may_be_data(path))
    return ", ".join(path.name for path in files if path not in read)


def _may_be_data(path: Path) -> bool:
    return suffix_of(path) not in NOT_DATA and not path.name.upper().startswith(
        ("README", "LICENSE", "NOTICE")
    )


def _name_the_rest(folder: Path, read: Collection[Path | None]) -> None:
    if names := _unread(folder, read):
        warn(f"These files in {folder} are no part of its layout, and are not read: {names}.")


def _refuse_the_rest(folder: Path, read: Collection[Path | None], form: str) -> None:
    """Refuse unread files in a folder whose files are the splits, since one may be a misnamed split."""
    if names := _unread(folder, read):
        raise InputError(
            f"{names} in {folder} may hold a split, and would be passed over. "
            f"Save each in the layout's format and name it {form}, or move it out of the folder."
        )


@contextmanager
def _fields(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"Row {number} of {path} lacks the field {error}. Add it.") from error
    except InputError:
        raise
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"Row {number} of {path} has a field of the wrong form ({error}). Fix it."
        ) from error


def _put(texts: dict[str, str], name: str, text: str, path: Path) -> None:
    if texts.setdefault(name, text) != text:
        raise InputError(f"{path} gives the id {name!r} two different texts. Remove one or rename it.")


def _read_beir(folder: Path, files: dict[str, Path]) -> RetrievalData:
    qrels = _files(folder / "qrels", (".tsv",))
    _refuse_the_rest(folder / "qrels", qrels.values(), "SPLIT.tsv")
    if "queries" not in files or not qrels:
        raise InputError(
            f"{folder} has a corpus, but the BEIR layout also needs queries.jsonl and qrels/*.tsv."
        )
    tools: dict[str, str] = {}
    for number, row in enumerate(read_records(files["corpus"]), 1):
        with _fields(files["corpus"], number):
            text = " ".join([row.get("title") or "", row["text"]]).strip()
            _put(tools, str(row["_id"]).strip(), text, files["corpus"])
    texts: dict[str, str] = {}
    parts: dict[str, tuple[Query, ...]] = {}
    for number, row in enumerate(read_records(files["queries"]), 1):
        with _fields(files["queries"], number):
            name = str(row["_id"]).strip()
            _put(texts, name, row["text"].strip(), files["queries"])
            parts[name] = tuple(_subquestions(name, row.get("metadata") or {}))

    queries: dict[str, list[Query]] = {}
    unjudged = set(texts)
    for split, path in qrels.items():
        judged = _read_qrels(path)
        unjudged -= judged.keys()
        if missing := [name for name in judged if name not in texts]:
            raise InputError(
                f"{path} names the query {missing[0]!r}, which {files['queries']} lacks. Add it."
            )
        queries[split] = [
            Query(name, texts[name], tuple(gold), parts[name], tuple(gold.values()))
            for name, grades in judged.items()
            if (gold := {tool: grade for tool, grade in grades.items() if grade > 0})
        ]
        if left_out := len(judged) - len(queries[split]):
            warn(f"{left_out} queries of {path} have no relevant tool, and are left out.")
    if unjudged:
        warn(f"{len(unjudged)} queries of {files['queries']} stand in no file of qrels/, and are left out.")
    return RetrievalData(tools, queries, str(folder))


def _subquestions(query: str, metadata: dict[str, Any]) -> Iterator[Query]:
    for number, part in enumerate(metadata.get("subquestions") or ()):
        if not isinstance(part["gold"], list):
            raise TypeError("a sub-question's gold is a list of ids")
        yield Query(f"{query}/{number}", part["text"].strip(), tuple(dict.fromkeys(map(str, part["gold"]))))


def _read_qrels(path: Path) -> dict[str, dict[str, int]]:
    judged: dict[str, dict[str, int]] = {}
    for number, cells in _qrels_rows(path):
        try:
            query, tool, score = cells
            grade = float(score)
        except ValueError:
            grade = float("nan")
        if not grade.is_integer():
            raise InputError(
                f"Line {number} of {path} reads {cells}. Write query-id, corpus-id and a whole-number score, "
                "in that order, with tabs between."
            )
        if judged.setdefault(query, {}).setdefault(tool, int(grade)) != grade:
            raise InputError(f"Line {number} of {path} gives {query}, {tool} a second score. Keep one.")
    if not judged:
        raise InputError(f"{path} has no rows.")
    return judged


def _qrels_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(read_text(path), newline=""), delimiter="\t")
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and [cell.lower().replace("_", "-") for cell in cells] != QRELS_COLUMNS:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {path} is not tab-separated text: {error}.") from error


def _read_seal_tools(folder: Path, files: dict[str, Path]) -> RetrievalData:
    tools: dict[str, str] = {}
    for number, row in enumerate(read_records(files["tool"]), 1):
        with _fields(files["tool"], number):
            spec = ToolSpec(row["api_name"], row["api_description"], {"properties": row["parameters"]})
            _put(tools, spec.name, tool_text(spec), files["tool"])
    queries: dict[str, list[Query]] = {split: [] for split in SEAL_SPLITS if split in files}
    for split, rows in queries.items():
        for number, row in enumerate(read_records(files[split]), 1):
            with _fields(files[split], number):
                gold = tuple(dict.fromkeys(call["api"] for call in row["calling"]))
                rows.append(Query(str(row["id"]), row["query"].strip(), gold))
    return RetrievalData(tools, queries, str(folder))


def _read_toolbench(folder: Path, files: dict[str, Path]) -> RetrievalData:
    """Each file is a split, and `all` is their union. The pool is the union of every query's `api_list`."""
    tools: dict[str, str] = {}
    queries: dict[str, list[Query]] = {}
    for name, path in files.items():
        split = name.capitalize()
        for number, row in enumerate(read_records(path), 1):
            with _fields(path, number):
                for api in row["api_list"]:
                    # Gold names no category, so an API that is listed under several is one tool.
                    tools.setdefault(toolbench_id(api["tool_name"], api["api_name"]), _api_text(api))
                gold = tuple(dict.fromkeys(toolbench_id(*pair) for pair in row["relevant APIs"]))
                query = Query(f"{split}/{row['query_id']}", row["query"].strip(), gold)
                queries.setdefault(split, []).append(query)
    refuse_copies({path: (q.key for q in queries[name.capitalize()]) for name, path in files.items()})
    queries["all"] = [query for split in queries.values() for query in split]
    return RetrievalData(tools, queries, str(folder))


def toolbench_id(tool: str, api: str) -> str:
    """The id of one API of a ToolBench tool."""
    return f"{tool} :: {api}"


def _api_text(api: dict[str, Any]) -> str:
    parameters = {each["name"]: each for each in api["required_parameters"] + api["optional_parameters"]}
    name = f"{api['category_name']} {api['tool_name']} {api['api_name']}"
    return tool_text(ToolSpec(name, api["api_description"] or "", {"properties": parameters}))
