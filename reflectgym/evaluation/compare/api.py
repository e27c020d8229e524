"""Comparing runs from Python. `reflectgym compare` calls this too."""

import os
from collections.abc import Collection
from pathlib import Path

from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.compare import comparison
from reflectgym.evaluation.compare.files import save_comparison
from reflectgym.evaluation.compare.groups import find_runs
from reflectgym.evaluation.compare.tables import Comparison
from reflectgym.evaluation.report.curves import AXES

__all__ = ["Comparison", "compare"]


def compare(
    *runs: str | os.PathLike[str],
    metric: str | None = None,
    against: str | None = None,
    allow: str | Collection[str] = (),
    out: str | os.PathLike[str] | None = None,
    x: str = "episodes",
) -> Comparison:
    """Group runs into methods by what differs in their settings, and rank the methods.

    ```python
    print(reflectgym.compare("runs/grpo", "runs/dapo"))
    ```

    Args:
        *runs: Each is a `Run`, a run's folder, or a folder with runs somewhere below it.
        metric: The metric to rank by. By default it is the environment's own.
        against: The label of the baseline. By default it is the method that is nearest to GRPO.
        allow: The keys of the protocol that may differ, such as `max_steps`.
        out: A folder for the tables, the plots and `report.html`. Without it, nothing is written.
        x: What the learning curves are plotted against: `episodes`, `tokens` or `time`.

    Returns:
        The comparison. It prints as a table, and its `methods` have the numbers.

    Raises:
        InputError: No run has a score, the runs were evaluated differently, two runs of a method share a
            seed, or `out` has files that would be overwritten.
    """
    check_choice("x", x, AXES)
    if not runs:
        raise InputError("There is nothing to compare. Give runs, or folders that hold runs.")
    for run in runs:
        if not isinstance(run, str | os.PathLike):
            raise InputError(
                f"A {type(run).__name__} is not a run or a folder. For a list of runs, write compare(*runs)."
            )
    if isinstance(allow, str):
        allow = [key.strip() for key in allow.strip("[]").split(",") if key.strip()]
    found = comparison.compare(find_runs([Path(run).expanduser() for run in runs]), metric, against, allow)
    if out is not None:
        save_comparison(found, x, Path(out).expanduser())
    return found
