"""Labelled states as token sequences for supervised training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reflectgym.actions import REVIEW_VERDICTS, VERDICTS, parse_action
from reflectgym.envs.loop.labels import Label
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.tokens import Segment, TokenSequence, chains, merged

Example = list[TokenSequence]
"""One episode's sequences. They go into one update, so that their shared prefixes are computed once."""

Stratum = tuple[int, str]  # a step's position, and the verdict that is true there
MOST_WEIGHT = 10.0  # so that one verdict of a rare class can't swamp an update


def example(
    chat: ChatFormat,
    contexts: Sequence[list[int]],
    labels: Sequence[Label],
    verdict_weights: Mapping[Stratum, float] | None = None,
) -> Example:
    """Train each context toward its label. Where the episode took another action, the label is a branch."""
    segments, weights = [], {}
    for step, (context, label) in enumerate(zip(contexts, labels, strict=True)):
        ids = chat.reply(label.text)
        if label.known is not None:
            ids = ids[: _shared_length(ids, chat.reply(label.text[: label.known]))]
        if label.known != 0 and ids:
            segments.append(Segment(context, ids, step=step))
        if verdict_weights and (verdict := _verdict(label)):
            for index in _verdict_tokens(chat, label.text, verdict):
                weights[step, index] = verdict_weights[step, verdict]
    if not weights:
        return [merged(chain) for chain in chains(segments)]
    return [
        replace(
            merged(chain),
            weights=[weights.get((one.step, i), 1.0) for one in chain for i in range(len(one.sampled))],
        )
        for chain in chains(segments)
    ]


def balancing_weights(episodes: Sequence[Sequence[Label]]) -> dict[Stratum, float]:
    """Weights under which the verdicts at one position count alike, so that the position gives no hint."""
    counts = Counter(
        (step, verdict)
        for labels in episodes
        for step, label in enumerate(labels)
        if (verdict := _verdict(label))
    )
    weights = {}
    for (step, verdict), count in counts.items():
        rivals = [counts[step, other] for other in _classes(verdict) if counts[step, other]]
        weights[step, verdict] = sum(rivals) / len(rivals) / count
    return {stratum: min(MOST_WEIGHT, weight) for stratum, weight in weights.items()}


def _verdict(label: Label) -> str | None:
    reflection = parse_action(label.text).reflection
    return reflection.verdict if reflection else None


def _classes(verdict: str) -> Sequence[str]:
    return REVIEW_VERDICTS if verdict in REVIEW_VERDICTS else VERDICTS


def _verdict_tokens(chat: ChatFormat, text: str, verdict: str) -> set[int]:
    """The tokens that tell this verdict from each of the others."""
    ids, others = chat.reply(text), set(_classes(verdict)) - {verdict}
    variants = (text.replace(f'verdict="{verdict}"', f'verdict="{other}"', 1) for other in others)
    return {_shared_length(ids, chat.reply(variant)) for variant in variants}


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
