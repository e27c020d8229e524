"""What the labels say comes next in any state of an episode, whoever led it there."""

from dataclasses import dataclass

from reflectgym.envs.loop.demonstrator import Demonstrator, seen_text, words_of
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.reflections import STILL_NEED
from reflectgym.episode import Due


@dataclass(frozen=True)
class Label:
    """The action to learn in one state."""

    text: str
    known: int | None = None
    """How many of its characters the policy could know, if not all. Training on the rest teaches guessing."""


def label_of(env: ToolEnv) -> Label:
    """The next action of a started environment: a true reflection, and an imitable call or the answer."""
    demonstrator, episode = Demonstrator(env), env.episode
    if env.due == Due.REVIEW:
        return Label(demonstrator.review())
    calls = () if demonstrator.must_stop() else demonstrator.imitable_calls()
    if calls:
        return Label(demonstrator.action(calls))
    if calls is None:
        # The labels say to go on, but nothing that the policy has read says how.
        (need, *_) = demonstrator.open_needs() or episode.asked.needs or ()
        text = demonstrator.action([need.call])
        return Label(text, text.rfind(STILL_NEED) + len(STILL_NEED) if env.due == Due.REFLECTION else 0)
    text = demonstrator.action(answer=env.gold_answer(episode.asked))
    if not (demonstrator.is_complete() or episode.steps):
        return Label(text, 0)  # only the labels know that it is not worth a try
    if not demonstrator.is_complete() and not _has_read_the_answer(env):
        return Label(text, text.rindex("<answer>") + len("<answer"))
    return Label(text)


def _has_read_the_answer(env: ToolEnv) -> bool:
    task = env.episode.asked
    return bool(task.answers) and words_of(env.answer_words(task)) <= words_of(seen_text(env.episode))
