"""What a long job tells the user while it runs: notes, warnings, and progress with the time left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from reflectgym.masking import mask_message

# Markup is off because messages quote users' and models' text.
console = Console(
    stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
)

LOG_FILE_INTERVAL_SECONDS = 30


def note(message: str) -> None:
    """Tell the user something on standard error, with secrets masked."""
    console.print(mask_message(message))


def warn(message: str) -> None:
    """Warn the user on standard error, with secrets masked."""
    console.print(f"Warning: {mask_message(message)}", style="yellow")


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, detail="")`. Draws a bar on a terminal, and occasional lines in a log file."""
    columns = (
        TextColumn(label, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    started = last_line = time.monotonic()
    done = 0
    bar = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
    )
    task = bar.add_task("", total=total)

    def advance(count: int = 1, detail: str = "") -> None:
        nonlocal done, last_line
        done += count
        bar.update(task, advance=count, description=detail)
        now = time.monotonic()
        if bar.disable and 0 < done < total and now - last_line > LOG_FILE_INTERVAL_SECONDS:
            last_line = now
            seconds = bar.tasks[0].time_remaining
            left = "" if seconds is None else f", {_clock(seconds)} left"
            note(f"{label}: {done}/{total}{left}  {detail}".rstrip())

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
    note(f"{label}: {done}/{total} in {_clock(time.monotonic() - started)}")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
