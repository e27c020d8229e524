"""Turning a transcript into token ids through a model's chat template, without encoding anything twice."""

import re
from array import array
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from reflectgym.actions import TAG_NAMES
from reflectgym.episode import Episode
from reflectgym.errors import InputError
from reflectgym.policies.rollout import Rollout, Segment

KEPT_TEXTS = 20_000  # a group shares its prompt, and demonstrations are measured before they are shown
_MARKS = ("FIRSTOBSERVATION", "FIRSTACTION", "NEXTOBSERVATION")
_GRAMMAR_TAGS = {f"<{slash}{name}>" for name in TAG_NAMES for slash in ("", "/")}


class ChatFormat:
    """Observations take the user's role, which every template has.

    The template is rendered once, around marks, to learn the text between turns. Turns are then joined in
    ids, so each is a prefix of the next even where the template would rewrite earlier ones.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._ids = lru_cache(KEPT_TEXTS)(
            lambda text: array("i", tokenizer.encode(text, add_special_tokens=False))
        )
        name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Set model= to an instruct model, which has one.")
        try:
            self._before_first, self._after_first = self._render(_MARKS[:1]).split(_MARKS[0])
            _, rest = self._render(_MARKS).split(_MARKS[1])
            between, self._after_next = rest.split(_MARKS[2])
        except Exception as error:
            raise InputError(
                f"The chat template of {name} can't render a plain conversation ({error}). "
                "Choose another model=."
            ) from error

        controls = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or token.content[0] in "<[")
        }
        end = _any_of(controls).search(between)
        if end is None or between[: end.start()].strip():
            raise InputError(
                f"The chat template of {name} ends a turn with no special token. Choose another model=."
            )
        self.end_of_turn: int = controls[end[0]]
        self._before_next = between[end.end() :]
        self._in_results = _any_of(controls)
        self._in_actions = _any_of(controls.keys() - _GRAMMAR_TAGS)

    def opening(self, prompt: str) -> list[int]:
        return self._encode(self._before_first, prompt, self._after_first, self._in_actions)

    def continuation(self, sampled: list[int], observation: str) -> list[int]:
        """The ids between one action and the next. They end the turn if the action was cut short."""
        closing = [] if sampled[-1] == self.end_of_turn else [self.end_of_turn]
        return closing + self._encode(self._before_next, observation, self._after_next, self._in_results)

    def reply(self, text: str) -> list[int]:
        return [*self._encode("", text, "", self._in_actions), self.end_of_turn]

    def conversation(self, turns: Sequence[str]) -> list[int]:
        """The ids of turns that are the user's and the assistant's by turns, up to the next reply."""
        ids = self.opening(turns[0])
        for reply, observation in zip(map(self.reply, turns[1::2]), turns[2::2], strict=True):
            ids += reply + self.continuation(reply, observation)
        return ids

    def text(self, sampled: list[int]) -> str:
        ids = sampled[:-1] if sampled[-1] == self.end_of_turn else sampled
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def as_rollout(self, episode: Episode, untrained: Collection[int] = ()) -> Rollout:
        """A scripted episode in the ids that a model would have read and written."""
        context, segments = self.opening(episode.prompt), []
        for index, step in enumerate(episode.steps):
            action = self.reply(step.action.text)
            if index not in untrained:
                segments.append(Segment(context, action, step=index))
            context = context + action + self.continuation(action, step.observation)
        return Rollout(episode, segments)

    def _render(self, turns: tuple[str, ...]) -> str:
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _encode(self, before: str, text: str, after: str, controls: re.Pattern[str]) -> list[int]:
        """A control token spelt out in `text` is encoded in two pieces, so that it stays text."""
        whole = before + text + after
        cuts = [0, *(len(before) + match.start() + 1 for match in controls.finditer(text)), len(whole)]
        pieces = (whole[start:end] for start, end in pairwise(cuts))
        return [token for piece in pieces for token in self._ids(piece)]


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
