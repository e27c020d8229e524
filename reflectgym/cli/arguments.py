"""Arguments of the commands that take folders or a file, and then `key=value`."""

from collections.abc import Sequence
from pathlib import Path


def paths_and_settings(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Split paths from settings. A word with `=` is a path if it exists, as a sweep's run folders do."""
    is_path = {word: "=" not in word or Path(word).expanduser().exists() for word in arguments}
    paths = [Path(word).expanduser() for word in arguments if is_path[word]]
    return paths, [word for word in arguments if not is_path[word]]
