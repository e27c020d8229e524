"""`reflectgym pairs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.evaluation.compare.pairs import export_pairs
from reflectgym.settings import Positive, Section, read_settings
from reflectgym.storage.run_folder import RunFolder


@dataclass
class PairSettings(Section):
    """The settings of `reflectgym pairs`."""

    out: str = "pairs"
    """The folder to write to."""
    limit: Positive | None = None
    """The most pairs. By default there is one for each task that both runs scored."""
    seed: int = 0
    """The seed of the choice of tasks, and of which run stands first."""


def run(arguments: Sequence[str]) -> None:
    """Export two runs' episodes for blind rating."""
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
