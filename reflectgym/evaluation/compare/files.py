"""Writing a comparison's tables, plots and report."""

from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.evaluation.compare.tables import Comparison
from reflectgym.evaluation.report.html import is_report, render_page
from reflectgym.io.outputs import opens_with, write_outputs

_OPENINGS = {
    "comparison.md": "| Method | Seeds | Mean | IQM |",
    "comparison.tex": "\\begin{table}\\centering\\small\n\\begin{tabular}{lrrr",
    "comparison.csv": "method,metric,seeds,mean,mean_low,",
}


def save_comparison(comparison: Comparison, axis: str, out: Path) -> None:
    """Write every form of a comparison into a folder. `axis` is what its curves are plotted against."""
    from reflectgym.evaluation.compare.plots import plot_files  # Matplotlib is slow to import.

    if (out / "config.yaml").exists() or out.is_file():
        raise InputError(f"{out} is a run or a file, and is never overwritten. Choose another out=.")
    sets = comparison.sets
    files: dict[str, str | bytes | None] = {
        "comparison.md": comparison.as_markdown(),
        "comparison.tex": comparison.as_latex(),
        "comparison.csv": comparison.as_csv(),
        "sets.md": sets.as_markdown() if sets else None,
        "sets.tex": sets.as_latex() if sets else None,
        "sets.csv": sets.as_csv() if sets else None,
        **plot_files(comparison, axis),
        "report.html": _page(comparison),
    }
    write_outputs(out, files, _is_of_a_comparison)


def write_comparison_report(comparison: Comparison, path: Path) -> Path:
    """Write a comparison's HTML report alone, and return its path."""
    write_outputs(path.parent, {path.name: _page(comparison)}, is_report)
    return path


def _page(comparison: Comparison) -> str:
    groups = {method.label: [run.folder for run in method.runs] for method in comparison.methods}
    return render_page("Comparison", comparison.rows(), comparison.notes, groups, comparison.metric)


def _is_of_a_comparison(path: Path) -> bool:
    """Recognise our files in a folder that has no record of them.

    Plots bear no mark, but they were written after the tables and before the report.
    """
    if path.stem == "sets":  # these always come with a record
        return False
    first, last = path.with_name("comparison.md"), path.with_name("report.html")
    if not (is_report(last) and all(opens_with(path.with_name(n), start) for n, start in _OPENINGS.items())):
        return False
    return first.stat().st_mtime <= path.stat().st_mtime <= last.stat().st_mtime
