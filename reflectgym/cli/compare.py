"""`reflectgym compare`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rich.console import Console

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.errors import InputError
from reflectgym.evaluation.compare.api import Comparison, compare
from reflectgym.settings import Section, read_settings


@dataclass
class CompareSettings(Section):
    """The settings of `reflectgym compare`, which are the keywords of `reflectgym.compare`."""

    out: str | None = None
    """Where to write."""
    metric: str | None = None
    """The metric to rank by. By default it is the environment's own."""
    against: str | None = None
    """The label of the baseline. By default it is the method that is nearest to GRPO."""
    x: str = "episodes"
    """What the learning curves are plotted against."""
    allow: str = ""
    """The keys of the protocol that may differ, with commas between them."""


def run(arguments: Sequence[str]) -> None:
    """Compare runs, print the table, and write its files."""
    paths, settings = read_arguments("compare", arguments)
    out = Path(settings.out or "comparison").expanduser()
    print_comparison(compare(*paths, **asdict(replace(settings, out=str(out)))), out)


def read_arguments(command: str, arguments: Sequence[str]) -> tuple[list[Path], CompareSettings]:
    """The folders and the settings of a command that compares runs."""
    paths, words = paths_and_settings(arguments)
    if not paths:
        raise InputError(f"Write: reflectgym {command} DIR [DIR ...] [out=…] [metric=NAME] [against=METHOD]")
    return paths, read_settings(CompareSettings, dict(word.split("=", 1) for word in words), command)


def print_comparison(comparison: Comparison, out: Path) -> None:
    """Print the table, folded to fit a terminal, and say where its files are."""
    console = Console()
    print(comparison.as_text(console.width) if console.is_terminal else comparison)
    print(f"Tables, plots and report.html: {out}")
