"""The shape that `tool_match` and `parameters` share: needs met count for, and wasted calls against."""

from collections.abc import Callable

from reflectgym.episode import CallResult, Episode, Status

WASTE_DECAY = 0.8


def progress_score(episode: Episode, to_blame: Callable[[CallResult, bool], bool]) -> float | None:
    """(m + 0.8^w) / (N + 1). `to_blame(result, tool_fits)` says which wasted calls count in w.

    Only needs that were really met count in m. Credit for a near miss would pay for calls that meet none.
    """
    needs = episode.task.needs
    if needs is None:
        return None
    if not episode.steps:
        return 0.0
    met: set[int] = set()
    wasted = 0
    for result in episode.results:
        if result.wasted:
            open_needs = (need for index, need in enumerate(needs) if index not in met)
            fits = result.status != Status.UNKNOWN_TOOL and any(
                n.allows(result.call.name) for n in open_needs
            )
            wasted += to_blame(result, fits)
        met.update(result.met)
    return (len(met) + WASTE_DECAY**wasted) / (len(needs) + 1)
