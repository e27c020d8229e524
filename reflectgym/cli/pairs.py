"""`reflectgym pairs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reflectgym.errors import InputError, check_range
from reflectgym.evaluation.compare.pairs import export_pairs
from reflectgym.settings import read_settings
from reflectgym.storage.run_folder import RunFolder


@dataclass
class PairSettings:
    out: str = "pairs"
    limit: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_range("limit", self.limit, 1)


def run(arguments: Sequence[str]) -> None:
    if len(arguments) < 2 or any("=" not in argument for argument in arguments[2:]):
        raise InputError("Write: reflectgym pairs RUN RUN [out=DIR] [limit=N] [seed=0]")
    first, second = (RunFolder.open(Path(argument).expanduser()) for argument in arguments[:2])
    settings = read_settings(
        PairSettings, dict(argument.split("=", 1) for argument in arguments[2:]), "pairs"
    )
    out = Path(settings.out).expanduser()
    counts = export_pairs((first, second), out, settings.limit, settings.seed)
    for one in counts["runs"]:
        print(f"{one['run']}: n={one['n']}, errors={one['errors']}")
    print(f"{counts['pairs']} pairs are in {out / 'pairs.csv'}. Both scored {counts['tasks_in_both']} tasks.")
    print(f"Keep {out / 'key.json'} from the raters.")
