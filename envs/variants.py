"""Public downloads hold variants of a data set beside it. Choosing among them, and saying so."""

from collections.abc import Callable, Sequence
from pathlib import Path

from reflectgym.progress import note


def preferred(files: Sequence[Path], is_wanted: Callable[[str], bool], reason: str) -> list[Path]:
    """The files whose lower-case names are wanted, or else all. Those that are left out are named."""
    kept = [file for file in files if is_wanted(file.name.lower())] or list(files)
    if left_out := [file.name for file in files if file not in kept]:
        note(f"Not read: {', '.join(left_out)}, since {reason}. To play such a file, set env.data= to it.")
    return kept
