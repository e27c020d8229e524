"""Sorting episodes by the first thing that went wrong in them."""

from reflectgym.episode import Episode, Status

SOLVED, ERROR = "solved", "error"
OUTCOMES = (
    SOLVED,
    "retrieval miss",
    "wrong tool",
    "wrong arguments",
    "no recovery",
    "stopped early",
    "no answer",
    "wrong answer",
    ERROR,
)


def outcome(episode: Episode) -> str:
    """Which of `OUTCOMES` an episode had."""
    if episode.error:
        return ERROR
    if episode.metrics["success"]:
        return SOLVED
    if episode.metrics.get("retrieval_miss"):
        return "retrieval miss"
    unmet = episode.unmet_needs
    if not unmet:
        return "wrong answer" if episode.answered else "no answer"
    if episode.metrics.get("recovery_rate", 1) < 1:
        return "no recovery"
    # A slip that a later call made good is not what failed.
    results = episode.results
    progress = max((index + 1 for index, result in enumerate(results) if result.met), default=0)
    wasted = [result for result in results[progress:] if result.wasted] or [
        result
        for index, result in enumerate(results)
        if result.wasted
        and any(need.allows(result.call.name) for need in unmet)
        and not any(later.met and later.call.name == result.call.name for later in results[index:])
    ]
    if not wasted:
        return "stopped early" if episode.answered else "no answer"
    for result in wasted:
        aimed_at = [need for need in unmet if need.allows(result.call.name)]
        if aimed_at and result.status == Status.OK and any(need.evidence for need in aimed_at):
            return "retrieval miss"
    aimed = any(r.status == Status.MALFORMED or any(n.allows(r.call.name) for n in unmet) for r in wasted)
    return "wrong arguments" if aimed else "wrong tool"
