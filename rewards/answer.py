"""The answer is correct by the task's official metric, complete, and supported by results that met needs."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from reflectgym.episode import Episode
from reflectgym.rewards.grading.text import same_text, typed
from reflectgym.rewards.metrics import exact_match, normalise, token_f1

UNSUPPORTED_SHARE = 0.8
REVISED_SHARE = 0.9
# The least that an exactly right answer can score.
FLOOR = UNSUPPORTED_SHARE * REVISED_SHARE

_NUMERAL = re.compile(r"(?:(?<![\w.])-?\.?)?\d+(?:\.\d+)*")
_HEDGES = {"or", "not", "either", "neither", "nor"}


def answer_reward(episode: Episode) -> float | None:
    """Score the last answer. It is None where the question has no gold answer to grade it by."""
    answered = episode.answered
    if answered and not answered[-1].grade:
        return None
    # Where no call is the right move, so is broken output by the official rule. It must not pay.
    if not answered or (episode.answer is None and not episode.task.needs):
        return 0.0
    if episode.task.follow_ups:
        score = _of_all_turns(episode)
    else:
        score = _shaped(episode.metric, answered[-1].grade or {}, episode.answer or "", episode.task.answers)
    needs = episode.task.needs
    support = len(episode.met) / len(needs) if needs else 1.0
    return score * _revision(episode) * (UNSUPPORTED_SHARE + (1 - UNSUPPORTED_SHARE) * support)


def _of_all_turns(episode: Episode) -> float:
    """As in the task's grade, success needs every turn, and any other metric is their mean."""
    scores = [
        _shaped(episode.metric, grade, step.action.answer or "", episode.task.at_turn(step.turn).answers)
        for step in episode.turn_ends
        if episode.metric in (grade := step.turn_grade or {})
    ]
    return min(scores) if episode.metric == "success" else fmean(scores)


def _shaped(metric: str, grade: Mapping[str, float], answer: str, golds: Sequence[str]) -> float:
    score = grade[metric]
    if metric in ("f1", "em"):
        matched = [gold for gold in golds if exact_match(answer, gold) or token_f1(answer, gold)]
        if matched and all(_contradicts(answer, gold) for gold in matched):
            return 0.0
    if 0 < score < 1 and golds:
        score *= max(_completeness(answer, gold) * _brevity(answer, gold) for gold in golds)
    return score


def _revision(episode: Episode) -> float:
    """A partly right answer that a review left as it was keeps its score, or calling it right would pay."""
    first, *later = (step.grade or {} for step in episode.answered)
    return REVISED_SHARE if later and (later[-1] != first or first["success"]) else 1.0


def _contradicts(answer: str, gold: str) -> bool:
    """The official metrics drop signs, points and articles, and give "not Paris" a share of "Paris"."""
    if not normalise(gold):
        return not same_text(answer, gold)
    given, wanted = _numerals(answer), _numerals(gold)
    added = set(normalise(answer).split()) - set(normalise(gold).split())
    return bool(given and wanted and given.isdisjoint(wanted)) or bool(added & _HEDGES)


def _numerals(text: str) -> set[str]:
    return set(_NUMERAL.findall(re.sub(r"(?<=\d),(?=\d{3}\b)", "", typed(text))))


def _completeness(answer: str, gold: str) -> float:
    """The share of a several-part answer's parts that are there."""
    words = set(normalise(answer).split())
    parts = [set(normalise(part).split()) for part in re.split(r", |; | and ", gold)]
    return sum(bool(part & words) or not part for part in parts) / len(parts)


def _brevity(answer: str, gold: str) -> float:
    """Under F1 alone, listing k candidates earns 2/(k+1), which beats the 1/k of choosing one."""
    return min(1.0, len(normalise(gold).split()) / max(1, len(normalise(answer).split())))
