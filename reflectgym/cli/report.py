"""`reflectgym report`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.cli.compare import read_arguments
from reflectgym.errors import InputError
from reflectgym.evaluation.compare.api import compare
from reflectgym.evaluation.compare.files import write_comparison_report
from reflectgym.evaluation.report.html import write_run_report
from reflectgym.storage.run_folder import RunFolder


def run(arguments: Sequence[str]) -> None:
    """Write the HTML report of one run, or of a comparison of several."""
    paths, words = paths_and_settings(arguments)
    named = dict(word.split("=", 1) for word in words)
    out = Path(named["out"]).expanduser() if "out" in named else None
    if out and (out.suffix != ".html" or not out.parent.is_dir()):
        raise InputError(f"out={out} must be an .html file in a folder that exists.")
    if len(paths) == 1 and (paths[0] / "config.yaml").exists() and named.keys() <= {"out"}:
        if not (folder := RunFolder.open(paths[0])).is_finished:
            raise InputError(f"{folder.path} has not finished, so it has no results to report.")
        print(write_run_report(folder, out))
    else:
        paths, settings = read_arguments("report", arguments)
        comparison = compare(*paths, **asdict(replace(settings, out=None)))
        print(write_comparison_report(comparison, out or Path("comparison.html")))
