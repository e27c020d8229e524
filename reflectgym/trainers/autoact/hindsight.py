"""What the reviewer learns from, and what the team does after an objection. Both come from the attempts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reflectgym.actions import Reflection, parse_action, write_action
from reflectgym.episode import Due, Episode, Step
from reflectgym.evaluation.episodes import episode_row, read_episodes
from reflectgym.io.files import append_json_lines
from reflectgym.progress import warn
from reflectgym.trainers.autoact.stages import StageCounts
from reflectgym.trainers.autoact.synthesis import is_correct, solutions

# They part at one token, so that a greedy reviewer gives the verdict that it finds likelier.
REVIEWS = {
    "right": "The answer is supported by the results.",
    "wrong": "The answer is not supported by the results.",
}
RECOVERIES = 0.25  # for each verdict. Half follow a true objection, and half a false one


@dataclass(frozen=True)
class Hindsight:
    """Attempts with reviews that were added once the answers had been graded."""

    verdicts: tuple[Episode, ...] = ()  # each ends with its true review
    recoveries: tuple[Episode, ...] = ()  # each goes on from "wrong" to the right answer

    @classmethod
    def of(cls, attempts: Sequence[Episode], most: int) -> "Hindsight":
        """Choose at most `most` verdicts. After any number of calls, as many are right as wrong."""
        solved, pairs = solutions(attempts), _contrasts(attempts)[: max(1, most // 2)]
        verdicts = [one for right, wrong in pairs for one in (_reviewed(right), _reviewed(wrong, "wrong"))]
        if not pairs:
            warn("No right and wrong attempts made as many calls, so the reviewer learns only to agree.")
            verdicts = list(map(_reviewed, solved.values()))[:most]
        failures = [wrong for _, wrong in pairs if wrong.task.id in solved]
        # Those that lack a page come first, since going on helps them most.
        failures.sort(key=lambda wrong: not wrong.unmet_needs)
        failures = failures[: round(RECOVERIES * len(pairs))]
        # Without false alarms the team would learn to drop its answer whenever the reviewer objects.
        starts = failures + [right for right, _ in pairs[: len(failures)]]
        return cls(tuple(verdicts), tuple(_recovery(start, solved[start.task.id]) for start in starts))

    @classmethod
    def read(cls, folder: Path) -> "Hindsight":
        """What a finished stage saved."""
        return cls(*(tuple(read_episodes(folder / f"{name}.jsonl")) for name in ("verdicts", "recoveries")))

    def write(self, folder: Path) -> StageCounts:
        """Save the episodes in `folder`, and count them."""
        append_json_lines(folder / "verdicts.jsonl", map(episode_row, self.verdicts))
        append_json_lines(folder / "recoveries.jsonl", map(episode_row, self.recoveries))
        right = sum(map(is_correct, self.verdicts))
        return {"right": right, "wrong": len(self.verdicts) - right, "recoveries": len(self.recoveries)}

    def __add__(self, other: "Hindsight") -> "Hindsight":
        return Hindsight(self.verdicts + other.verdicts, self.recoveries + other.recoveries)


def _contrasts(attempts: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Pairs of a right and a wrong attempt with as many calls, or else the count would give the verdict away.

    Pairs from one question come first. Its answer is known to be reachable, and only what matters differs.
    A partly right answer is neither.
    """
    rights, wrongs = defaultdict[int, dict[str, Episode]](dict), defaultdict[int, dict[str, Episode]](dict)
    for attempt in attempts:
        if is_correct(attempt):
            rights[len(attempt.results)].setdefault(attempt.task.id, attempt)
        elif not attempt.error and attempt.answer is not None and attempt.metrics[attempt.metric] == 0:
            wrongs[len(attempt.results)].setdefault(attempt.task.id, attempt)
    alike, unlike = list[tuple[Episode, Episode]](), list[tuple[Episode, Episode]]()
    for calls, right in rights.items():
        wrong = wrongs[calls]
        alike += [(right.pop(id_), wrong.pop(id_)) for id_ in list(right) if id_ in wrong]
        unlike += zip(right.values(), wrong.values(), strict=False)
    return alike + unlike


def _reviewed(attempt: Episode, verdict: str = "right") -> Episode:
    review = parse_action(write_action(reflection=Reflection(verdict, text=REVIEWS[verdict])))
    return replace(attempt, steps=[*attempt.steps, Step(review, Due.REVIEW)])


def _recovery(start: Episode, solution: Episode) -> Episode:
    """An attempt and an objection, then the solution's calls that the attempt lacks, and its answer."""
    made = [result.call for result in start.results]

    def adds(step: Step) -> bool:
        if start.task.needs:
            return any(set(result.met) - start.met for result in step.results)
        return any(result.call not in made for result in step.results)

    rest = [*filter(adds, solution.steps[:-1]), solution.steps[-1]]
    return replace(solution, steps=[*_reviewed(start, "wrong").steps, *rest])
