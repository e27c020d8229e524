"""`reflectgym export`: a run's policy as a model that plain transformers loads."""

from collections.abc import Sequence
from pathlib import Path

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.errors import InputError
from reflectgym.experiment.export import export_run
from reflectgym.experiment.keys import parse_arguments
from reflectgym.storage.run_folder import RunFolder


def run(arguments: Sequence[str]) -> None:
    """Export the run that the arguments name, and print the folder."""
    paths, words = paths_and_settings(arguments)
    given = parse_arguments(words)
    out = given.pop("out", None)
    if len(paths) != 1 or out == "":
        raise InputError("Write: reflectgym export RUN [out=DIR] [eval.checkpoint=best] [trust=true]")
    print(export_run(RunFolder.open(paths[0]), given, None if out is None else Path(out)))
