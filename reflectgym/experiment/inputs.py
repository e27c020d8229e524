"""The code and the files that a run's settings name. A run records them, so that a change is noticed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.experiment.references import digest_of, source_of
from reflectgym.io.cache import fingerprint, remembered_digest
from reflectgym.io.files import file_digest, read_bytes, read_json_values, write_atomically
from reflectgym.masking import mask_code
from reflectgym.plugins import IN_MEMORY, provided, source_files
from reflectgym.policies.settings import TINY
from reflectgym.settings import as_json
from reflectgym.storage.run_folder import WEIGHTS, RunFolder, flattened
from reflectgym.tools.documents.reading import names_python
from reflectgym.tools.sources import LIBRARY

RECORD = "inputs.jsonl"
LARGE_FILE_BYTES = 1 << 20  # the digest of a larger file is remembered between runs
FUNCTION_KEYS = re.compile(r"env\.name|retriever\.name|algo\.(name|estimator)|rewards\..*\.function")
_TOOLS = re.compile(r"env\.(parts\..*\.)?(tools|extra_tools)|algo\.library")
_PRESETS_REWARD = "reflectgym.envs.qa:official_score"  # it is ours, so a run that names it needs no trust
_MODELS = ("model", "algo.teacher", "algo.meta_agent")
# An environment fingerprints the tasks and passages that it reads from these.
ENV_DATA_KEYS = re.compile(r"env\.(parts\..*\.)?(data|corpus)")
# The protocol has these in other ways, or they differ between the seeds of one method.
_NOT_IN_THE_PROTOCOL = ("run", "data", "retriever.model")


def code_named(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that would run code from outside reflectgym, with its value."""
    for key, text in _texts(settings):
        if text == _PRESETS_REWARD:
            continue
        if (FUNCTION_KEYS.fullmatch(key) and ":" in text) or (_TOOLS.fullmatch(key) and _runs_code(text)):
            yield key, text
    for key, value in flattened(settings):
        if key.startswith("env.") and ":" in (part := key.partition(".weights.")[2]):
            yield "env.weights", part
        elif key == "policy.trust_remote_code" and value:
            yield key, "true"


@dataclass(frozen=True)
class Inputs:
    """For each setting, the digest of each file that it stands for."""

    files: dict[str, dict[str, str]]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Inputs":
        """Read the files that these settings name now."""
        files: dict[str, dict[str, str]] = {}
        for key, path in _files_named(settings):
            digest = remembered_digest if path.stat().st_size > LARGE_FILE_BYTES else file_digest
            files.setdefault(key, {})[str(path)] = digest(path)
        for key, reference in _in_memory(settings):
            files.setdefault(key, {})[reference] = digest_of(provided(reference))
        return cls(files)

    @classmethod
    def digests_of(cls, run: RunFolder) -> dict[str, str]:
        """For a protocol: a digest for each setting, which doesn't depend on where the files lie."""
        recorded = (cls.recorded(run) or cls({})).files
        kept = {key: files for key, files in recorded.items() if key not in _NOT_IN_THE_PROTOCOL}
        return {key: fingerprint(sorted(files.values())) for key, files in kept.items()}

    @classmethod
    def recorded(cls, run: RunFolder) -> "Inputs | None":
        """None for a run of format 1, which has no record."""
        if not (run.path / RECORD).exists():
            return None
        return cls({row["setting"]: row["files"] for row in read_json_values(run.path / RECORD)})

    def record(self, run: RunFolder) -> None:
        """Keep the digests, and a copy of the code."""
        for name, digest in {item for files in self.files.values() for item in files.items()}:
            if name.startswith(IN_MEMORY):
                stem, source = name.partition(":")[2], source_of(provided(name))
            elif name.endswith(".py"):
                stem, source = Path(name).stem, read_bytes(Path(name)).decode(errors="replace")
            else:
                continue
            run.code.mkdir(exist_ok=True)
            write_atomically(run.code / f"{stem}-{digest[:8]}.py", mask_code(source))
        run.write(RECORD, ({"setting": key, "files": files} for key, files in self.files.items()))

    def changed_since(self, earlier: "Inputs") -> list[str]:
        """The files that differ."""
        now, then = (
            {item for files in inputs.files.values() for item in files.items()} for inputs in (self, earlier)
        )
        return sorted({name for name, _ in now ^ then})


def check_base_model(run: RunFolder, model: str) -> None:
    """Refuse a model's folder whose weights are no longer those that the run's adapter was trained on."""
    then, now = (
        (inputs or Inputs({})).files.get("model", {})
        for inputs in (Inputs.recorded(run), Inputs.of({"model": model}))
    )
    before, after = (
        sorted(d for name, d in files.items() if name.endswith(".safetensors")) for files in (then, now)
    )
    if before and after and before != after and not run.full_model.exists():
        raise InputError(
            f"The weights in {model} have changed since {run.path} trained on them. Set model= to the "
            "earlier ones. A run that was given more steps keeps them in checkpoints/."
        )


def _texts(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    # As JSON, since a set or bytes in someone's YAML would be taken for a list or a text.
    for key, value in flattened(as_json(settings)):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and item.strip():
                yield key, item.strip()


def _runs_code(source: str) -> bool:
    kind = source.partition(":")[0]
    return kind == "mcp" or (kind not in LIBRARY and names_python(source))


def _in_memory(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(key, text) for key, text in code_named(settings) if text.startswith(IN_MEMORY)]


def _files_named(settings: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    code = list(code_named(settings))
    for key, text in code:
        if key != "policy.trust_remote_code" and not text.startswith(IN_MEMORY):
            yield from ((key, file) for file in _files_of_code(text))
    for key, text in _texts(settings):
        if (key, text) not in code:
            yield from ((key, file) for file in _files_of_data(key, text))


def _files_of_code(reference: str) -> Iterator[Path]:
    if not reference.startswith("mcp:"):
        yield from source_files(reference.rpartition(":")[0] or reference)
        return
    # Of a server's own files, only its code is sure to stay as it is while it works.
    words = [word.strip("\"'") for word in re.findall(r"\"[^\"]*\"|'[^']*'|\S+", reference[4:])]
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py") or before == "-m":
            yield from source_files(word)
        elif word.endswith((".js", ".mjs", ".ts", ".sh")):
            yield from _files_at(word)


def _files_of_data(key: str, text: str) -> Iterator[Path]:
    if _TOOLS.fullmatch(key):
        kind, _, argument = text.partition(":")
        yield from _files_at(argument.strip() if kind in LIBRARY else text, "**/*")
        if kind == "sql":
            yield from _files_at(f"{argument.strip()}-wal", skip_empty=True)
    elif key == "run" or (key in _MODELS and text != TINY and _files_at(f"{text}/config.yaml")):
        yield from (file for name in WEIGHTS for file in _files_at(f"{text}/{name}", "**/*"))
    elif key in _MODELS and text != TINY:
        yield from _files_at(text, "*")
    elif key == "warmup.data":
        yield from _files_at(text, "episodes.jsonl")
    elif key == "retriever.model":
        yield from _files_at(text, "**/*.safetensors")
    elif key == "data":
        yield from _files_at(text, "**/*")
    elif key == "policy.brief" or (key.startswith(("env.", "algo.")) and not ENV_DATA_KEYS.fullmatch(key)):
        yield from _files_at(text) if "." in text else ()


def _files_at(text: str, in_a_folder: str | None = None, skip_empty: bool = False) -> list[Path]:
    try:
        path = Path(text).expanduser().resolve()
        inside = sorted(path.glob(in_a_folder)) if text and in_a_folder and path.is_dir() else []
        shown = [file for file in inside if not any(p.startswith(".") for p in file.relative_to(path).parts)]
        return [file for file in (path, *shown) if file.is_file() and (file.stat().st_size or not skip_empty)]
    except (OSError, ValueError, RuntimeError):
        return []  # the text is no path
