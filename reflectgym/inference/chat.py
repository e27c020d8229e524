"""Turning a transcript into token ids through a model's chat template, without encoding anything twice."""

import re
from array import array
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from reflectgym.actions import END_THINK, TAG_NAMES, THINK, closes_a_thought
from reflectgym.episode import Episode
from reflectgym.errors import InputError
from reflectgym.inference.tokens import Segment

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Encodings are cached, because a group shares its prompt and each demonstration is encoded twice.
KEPT_TEXTS = 20_000
_MARKS = ("FIRSTOBSERVATION", "FIRSTACTION", "NEXTOBSERVATION")
_GRAMMAR_TAGS = {f"<{slash}{name}>" for name in TAG_NAMES for slash in ("", "/")}
TEMPLATE_DATE = datetime(2024, 7, 26)  # for templates that tell the date; it is Llama's own default
_DATE_CODES = [*(f"%{code}" for code in "aAbBdeFHIjmMpSTyY"), "%-d", "%-m"]
# A template can't be passed a function, so a macro replaces transformers' strftime_now.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{TEMPLATE_DATE.strftime(code)}')" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)
# How other models open and close a thought, with control tokens of their own.
_THOUGHT_MARKS = {
    "[THINK]": THINK,
    "[/THINK]": END_THINK,
    "<|channel>": THINK,
    "<channel|>": END_THINK,
    "<seed:think>": THINK,
    "</seed:think>": END_THINK,
    "<|START_THINKING|>": THINK,
    "<|END_THINKING|>": END_THINK,
}


class ChatFormat:
    """Turns a transcript into token ids, and sampled ids into text.

    The template is rendered once, around markers, to learn the text between turns. Turns are then joined in
    ids, so each is a prefix of the next even where the template would rewrite earlier ones. Observations
    take the user's role, which every template has.

    Args:
        tokenizer: A tokenizer with a chat template.

    Raises:
        InputError: The template is missing, or its turns can't be told apart.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        self._ids = lru_cache(KEPT_TEXTS)(
            lambda text: array("i", tokenizer.encode(text, add_special_tokens=False))
        )
        name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Set model= to an instruct model, which has one.")
        try:
            self._before_first, self._after_first = self._render(_MARKS[:1]).split(_MARKS[0])
            start, rest = self._render(_MARKS).split(_MARKS[1])
            _, self._before_earlier_reply = start.split(_MARKS[0])
            between, self._after_next = rest.split(_MARKS[2])
        except Exception as error:
            raise InputError(
                f"The chat template of {name} can't render a plain conversation ({error}). "
                "Choose another model=."
            ) from error
        if "a" not in tokenizer.decode(self._ids("a").tolist()):
            raise InputError(f"The tokenizer of {name} has no vocabulary. Copy its files again.")
        if re.search(r"<\|(channel|message|content_text)\|>", self._before_earlier_reply) and (
            self._before_earlier_reply != self._after_first
        ):
            raise InputError(
                f"{name} writes a turn as several messages in channels, which a local policy can't read. "
                "Serve it, and evaluate it with policy=endpoint, or choose another model=."
            )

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
        self._controls = set(controls.values())
        self.stop_tokens = {self.end_of_turn}
        self.add_stop_tokens(tokenizer.eos_token_id)
        self._thought_marks = _any_of(controls.keys() & _THOUGHT_MARKS.keys())
        self._opens_thought = self._after_next.rstrip().endswith(THINK)
        self._before_next = between[end.end() :]
        self._in_results = _any_of(controls)
        self._in_actions = _any_of(controls.keys() - _GRAMMAR_TAGS)

    def add_stop_tokens(self, ids: int | Sequence[int] | None) -> None:
        """Let these ids end a turn too. Ids of plain text, which a config's default may name, are ignored."""
        self.stop_tokens |= self._controls.intersection([ids] if isinstance(ids, int) else ids or ())

    def opening(self, prompt: str) -> list[int]:
        """The ids of the first prompt, up to where the model's reply begins."""
        return self._encode(self._before_first, prompt, self._after_first, self._in_actions)

    def continuation(self, sampled: list[int], observation: str) -> list[int]:
        """The ids between one action and the next. They end the turn if the action did not."""
        closing = [] if sampled[-1] == self.end_of_turn else [self.end_of_turn]
        return closing + self._encode(self._before_next, observation, self._after_next, self._in_results)

    def reply(self, text: str) -> list[int]:
        """The ids that a model would write for this text. They close a thought that the template opens."""
        if self._opens_thought and text.startswith(THINK):
            text = text.removeprefix(THINK)
        elif self._opens_thought and not closes_a_thought(text):
            text = f"\n{END_THINK}\n\n{text}"
        return [*self._encode("", text, "", self._in_actions), self.end_of_turn]

    def conversation(self, turns: Sequence[str]) -> list[int]:
        """The ids of alternating user and assistant turns, up to where the next reply begins."""
        if self._opens_thought:
            return self._conversation_without_thoughts(turns)
        ids = self.opening(turns[0])
        for reply, observation in zip(map(self.reply, turns[1::2]), turns[2::2], strict=True):
            ids += reply + self.continuation(reply, observation)
        return ids

    def text(self, sampled: list[int]) -> str:
        """Decode a turn. If the template opened <think>, so does the text, so a cut thought stays one."""
        ids = sampled[:-1] if sampled[-1] in self.stop_tokens else sampled
        text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        text = self._thought_marks.sub(lambda mark: _THOUGHT_MARKS[mark[0]], text)
        return THINK + text if self._opens_thought else text

    def segments(self, episode: Episode) -> list[Segment]:
        """A scripted episode in the ids that a model would have read and written."""
        context, segments = self.opening(episode.prompt), []
        for index, step in enumerate(episode.steps):
            action = self.reply(step.action.text)
            segments.append(Segment(context, action, step=index))
            context = context + action + self.continuation(action, step.observation)
        return segments

    def _conversation_without_thoughts(self, turns: Sequence[str]) -> list[int]:
        """Earlier replies stand as the template would write them. Only the next one starts in a thought."""
        ids = []
        for index, turn in enumerate(turns):
            after = self._after_next if index == len(turns) - 1 else self._before_earlier_reply
            if index % 2:
                ids += [*self._encode("", turn, "", self._in_actions), self.end_of_turn]
            elif index:
                ids += self._encode(self._before_next, turn, after, self._in_results)
            else:
                ids += self._encode(self._before_first, turn, after, self._in_actions)
        return ids

    def _render(self, turns: tuple[str, ...]) -> str:
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=FIXED_CLOCK + self.tokenizer.get_chat_template(),
        )

    def _encode(self, before: str, text: str, after: str, controls: re.Pattern[str]) -> list[int]:
        """A control token spelt out in `text` is encoded in two pieces, so that it stays text."""
        whole = before + text + after
        cuts = [0, *(len(before) + match.start() + 1 for match in controls.finditer(text)), len(whole)]
        pieces = (whole[start:end] for start, end in pairwise(cuts))
        return [token for piece in pieces for token in self._ids(piece)]


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
