"""`reflectgym compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.compare.comparison import Comparison, compare
from reflectgym.evaluation.compare.groups import find_runs
from reflectgym.evaluation.compare.tables import as_csv, as_latex, as_markdown, rows
from reflectgym.evaluation.report.curves import AXES
from reflectgym.evaluation.report.html import comparison_page, is_report
from reflectgym.io.outputs import opens_with, write_outputs
from reflectgym.settings import read_settings

_OPENINGS = {
    "comparison.md": "| Method | Seeds | Mean | IQM |",
    "comparison.tex": "\\begin{table}\\centering\\small\n\\begin{tabular}{lrrr",
    "comparison.csv": "method,metric,seeds,mean,mean_low,",
}


@dataclass
class CompareSettings:
    out: str | None = None
    metric: str | None = None  # None: the environment's own
    against: str | None = None  # a method's label. None: the nearest to GRPO, or else the first
    x: str = "episodes"  # what the plotted curves are set against
    allow: str = ""  # keys of the protocol that may differ, with commas between them

    def __post_init__(self) -> None:
        check_choice("x", self.x, AXES)


def run(arguments: Sequence[str]) -> None:
    comparison, settings = read_comparison("compare", arguments)
    print_comparison(comparison)
    out = Path(settings.out or "comparison").expanduser()
    save_comparison(comparison, settings.x, out)
    print(f"Tables, plots and report.html: {out}")


def read_comparison(command: str, arguments: Sequence[str]) -> tuple[Comparison, CompareSettings]:
    paths, words = paths_and_settings(arguments)
    if not paths:
        raise InputError(f"Write: reflectgym {command} DIR [DIR ...] [out=…] [metric=NAME] [against=METHOD]")
    settings = read_settings(CompareSettings, dict(word.split("=", 1) for word in words), command)
    allowed = [key.strip() for key in settings.allow.strip("[]").split(",") if key.strip()]
    return compare(find_runs(paths), settings.metric, settings.against, allowed), settings


def print_comparison(comparison: Comparison) -> None:
    header, *body = rows(comparison)
    table = Table(*header, box=box.SIMPLE_HEAD, padding=0)
    for column in table.columns:
        column.overflow = "fold"
    for row in body:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)
    console.print("\n".join(comparison.notes), soft_wrap=True)


def save_comparison(comparison: Comparison, axis: str, out: Path) -> None:
    from reflectgym.evaluation.report.plots import plot_files

    if (out / "config.yaml").exists() or out.is_file():
        raise InputError(f"{out} is a run or a file, and is never overwritten. Choose another out=.")
    renderers = {"md": as_markdown, "tex": as_latex, "csv": as_csv}
    tables = {f"comparison.{suffix}": render(comparison) for suffix, render in renderers.items()}
    files: dict[str, str | bytes | None] = {**tables, **plot_files(comparison, axis)}
    write_outputs(out, {**files, "report.html": comparison_page(comparison)}, _is_of_a_comparison)


def _is_of_a_comparison(path: Path) -> bool:
    """For a folder with no record. Plots bear no mark, but were written between the tables and the report."""
    first, last = path.with_name("comparison.md"), path.with_name("report.html")
    if not (is_report(last) and all(opens_with(path.with_name(n), start) for n, start in _OPENINGS.items())):
        return False
    return first.stat().st_mtime <= path.stat().st_mtime <= last.stat().st_mtime
