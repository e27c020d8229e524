"""A conversation of several user turns: when a turn ends, and how the turns' grades make the task's."""

from collections.abc import Container
from dataclasses import dataclass
from statistics import fmean

from reflectgym.episode import Episode, Task
from reflectgym.errors import InputError


@dataclass(frozen=True)
class TurnRules:
    """The rules of the loop that a benchmark's own protocol may change."""

    prose_ends_turn: bool = False
    """Whether text with no call and no `<answer>` ends the turn. It is a fault of format either way."""
    stops_loops: bool = True
    """Whether three steps in a row with the same calls and results end the episode."""
    grades_at_limit: bool = False
    """Whether the last turn is graded when its steps run out. That gives metrics, and no answer reward."""
    runs_held_back: bool = False
    """Whether a tool that is not offered yet runs when the policy guesses its name."""


def check_follow_ups(task: Task, single_turn: bool, tools: Container[str] | None) -> None:
    """Refuse follow-ups that can't be played. `tools` is None where a policy has chosen some of them."""
    if task.follow_ups and single_turn:
        raise InputError(f"Task {task.id} has follow-ups, but its environment sets single_turn.")
    for name in (name for follow_up in task.follow_ups for name in follow_up.tools):
        if tools is not None and name not in tools:
            raise InputError(f"Task {task.id} holds back the tool {name}, which does not exist.")


def whole_grade(episode: Episode) -> dict[str, float] | None:
    """Success needs every turn, and any other metric is their mean. None until every turn is graded."""
    grades = [step.turn_grade or {} for step in episode.turn_ends]
    if len(grades) <= len(episode.task.follow_ups):
        return None
    names = dict.fromkeys(name for grade in grades for name in grade)
    values = {name: [grade[name] for grade in grades if name in grade] for name in names}
    return {name: min(own) if name == "success" else fmean(own) for name, own in values.items()}


def turns_passed(episode: Episode) -> list[bool]:
    """Whether each turn passed. Where some have answers or needs, the others are free, and don't count."""
    task, turns = episode.task, range(len(episode.task.follow_ups) + 1)
    labelled = [turn for turn in turns if (asked := task.at_turn(turn)).answers or asked.needs]
    passed = {step.turn for step in episode.turn_ends if (step.turn_grade or {}).get("success")}
    return [turn in passed for turn in labelled or turns]
