"""Fetching public data and models, with a quick, plain failure when they can't be reached."""

import hashlib
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from http.client import HTTPException
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.io.cache import cached, fingerprint
from reflectgym.progress import note

TIMEOUT_SECONDS = 5


class Unreachable(InputError):
    """The caller adds the remedy, since it knows the setting that names a local copy."""


_PINS: dict[Path, dict[str, str]] = {}  # what each downloaded folder holds


def pins_of(path: Path) -> dict[str, str]:
    """For a path in a folder that this process downloaded, each source with its revision or its hash."""
    return next((_PINS[folder] for folder in (path, *path.parents) if folder in _PINS), {})


def hub_snapshot(repo: str, patterns: Sequence[str], revision: str) -> Path:
    """Download files of a Hugging Face data set at a commit. An earlier download needs no network."""
    from huggingface_hub import HfApi, snapshot_download

    request = {
        "repo_id": repo,
        "repo_type": "dataset",
        "revision": revision,
        "allow_patterns": list(patterns),
    }
    try:
        # The download itself retries for minutes, so ask once first.
        HfApi().repo_info(repo, repo_type="dataset", revision=revision, timeout=TIMEOUT_SECONDS)
        folder = Path(snapshot_download(**request))  # type: ignore[call-overload]
    except Exception as error:
        try:
            folder = Path(snapshot_download(**request, local_files_only=True))  # type: ignore[call-overload]
        except Exception:
            raise Unreachable(
                f"Can't get {repo} from the Hugging Face hub ({reason(error)}). Fetch {', '.join(patterns)} "
                f"from https://huggingface.co/datasets/{repo}/tree/{revision} into one folder."
            ) from error
    _PINS[folder] = {repo: revision}
    return folder


@cache
def must_stay_offline(model: str) -> bool:
    """Whether to load a model from the cache alone. Loading retries an unreachable hub for minutes."""
    if Path(model).is_dir():
        return False
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    is_cached = False
    try:
        is_cached = isinstance(try_to_load_from_cache(model, "config.json"), str)
        get_hf_file_metadata(hf_hub_url(model, "config.json"), timeout=TIMEOUT_SECONDS)
    except Exception as error:
        if is_cached:
            return True
        raise InputError(
            f"{model} is not a folder, and the Hugging Face hub did not give it ({reason(error)}). "
            "Check its full name and the connection, or give the folder of a downloaded copy."
        ) from error
    if not is_cached:
        note(f"{model} will be downloaded.")
    return False


def download_files(urls: Mapping[str, str], sha256: Mapping[str, str] | None = None) -> Path:
    """A cached folder that holds each URL under its relative name. Each names a commit, or has a hash."""
    hashes = sha256 or {}

    def write(folder: Path) -> None:
        for name, url in urls.items():
            note(f"Downloading {url}")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as source:
                    content = source.read()  # read in pieces, a reply that is cut short would pass for whole
                if name in hashes and hashlib.sha256(content).hexdigest() != hashes[name]:
                    raise OSError(f"its SHA-256 is not {hashes[name]}")
            except (OSError, HTTPException) as error:
                wanted = "".join(f"\n  {other} from {address}" for other, address in urls.items())
                raise Unreachable(
                    f"Can't download {url} ({reason(error)}). Save these in one folder:{wanted}\n"
                ) from error
            (folder / name).write_bytes(content)

    folder = cached("downloads", fingerprint([dict(urls), *hashes.values()]), write, lambda folder: folder)
    _PINS[folder] = {name: f"sha256:{hashes[name]}" if name in hashes else url for name, url in urls.items()}
    return folder


def reason(error: Exception) -> str:
    """The first line of an error, short enough for a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:120]


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide transformers' bars for loading and saving weights, and afterwards put back the user's choice."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda make, arguments, options: make(*arguments, **{**options, "disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)
