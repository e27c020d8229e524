"""`reflectgym sweep`: a W&B sweep file, run with no account. Run again, it does what is left."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.cli.compare import print_comparison
from reflectgym.errors import InputError, ReflectGymError
from reflectgym.evaluation.compare.api import compare
from reflectgym.evaluation.compare.files import save_comparison
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.sweeps.files import read_sweep
from reflectgym.experiment.sweeps.jobs import run_in_processes
from reflectgym.progress import note
from reflectgym.settings import Positive, Section, read_settings


@dataclass
class SweepSettings(Section):
    """The settings of `reflectgym sweep` itself. Any others go to every run."""

    out: str = ""
    """The folder of the runs."""
    jobs: Positive | None = None
    """How many runs go at once. By default it is one for each GPU, or else one."""
    count: Positive | None = None
    """The most runs to make."""


def run(arguments: Sequence[str]) -> None:
    """Make a sweep's runs, and compare them."""
    paths, words = paths_and_settings(arguments)
    given = parse_arguments(words)
    own = {key: given.pop(key) for key in vars(SweepSettings()) if key in given}
    if len(paths) != 1 or "out" not in own:
        raise InputError("Write: reflectgym sweep FILE out=DIR [jobs=N] [count=N] [key=value ...]")
    settings = read_settings(SweepSettings, own, "")
    out = Path(settings.out).expanduser()
    jobs = read_sweep(paths[0], settings.count).jobs(given, out)
    failed = run_in_processes(jobs, settings.jobs)
    if len(failed) < len(jobs):
        _summarise([job.folder for job in jobs if (job.folder / "config.yaml").exists()], out)
    if failed:
        raise ReflectGymError(f"{len(failed)} of {len(jobs)} runs failed. Run this again to retry them.")


def _summarise(folders: Sequence[Path], out: Path) -> None:
    try:
        comparison = compare(*folders)
    except InputError as error:
        note(f"The runs are in {out}, and were not compared. {error}")
        return
    save_comparison(comparison, "episodes", out / "comparison")
    print_comparison(comparison, out / "comparison")
