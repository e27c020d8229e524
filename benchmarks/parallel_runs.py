"""Many small training runs, one to a core."""

import multiprocessing
import os
from collections.abc import Mapping
from pathlib import Path

from reflectgym.cli.main import main


def train_all(runs: Mapping[Path, list[str]], processes: int | None = None) -> None:
    """Each folder gets a run with its settings. A finished one is kept, and an unfinished one resumed."""
    os.environ["OMP_NUM_THREADS"] = "1"  # a model so small gains more from parallel runs than from threads
    with multiprocessing.get_context("spawn").Pool(min(len(runs), processes or os.cpu_count() or 1)) as pool:
        pool.starmap(train, runs.items(), chunksize=1)


def train(folder: Path, settings: list[str]) -> None:
    try:
        main(["train", *settings, f"out={folder}", "resume=true"])
    except SystemExit:
        raise RuntimeError(f"The run {folder} failed.") from None
