"""`reflectgym table`: the AutoAct paper's table of methods, or of ablations. Run again, it goes on."""

from collections.abc import Sequence
from pathlib import Path

from reflectgym.cli.results import print_results
from reflectgym.errors import InputError
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.sweeps.jobs import run_here
from reflectgym.experiment.sweeps.paper_tables import TABLES, table_jobs, write_table


def run(arguments: Sequence[str]) -> None:
    """Make a run for each row, and print the table."""
    kind, *settings = arguments or [""]
    given = parse_arguments(settings)
    if kind not in TABLES or "out" not in given:
        raise InputError("Write: reflectgym table methods|ablations env=NAME out=DIR [model=NAME] [rows=a,b]")
    out = Path(given.pop("out")).expanduser()
    runs, path = [], out / f"{kind}.md"
    for folder in run_here(table_jobs(kind, given, out)):
        print_results(folder.results(), folder)
        runs.append(folder)
    print(f"\n{write_table(runs, path)}\nTable: {path}")
