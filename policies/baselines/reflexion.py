"""Reflexion: ReAct trials, with a diagnosis after each that fails. The gold label says which ones fail."""

from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.policies.baselines.react import react
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue
from reflectgym.policies.history import as_text, lines_of

DIAGNOSE = "That attempt failed. In two sentences, say what went wrong and what to do differently."


def reflexion(game: ToolEnv, examples: Sequence[Example], trials: int) -> Dialogue:
    advice = ""
    for trial in range(1, trials + 1):
        yield from react(game, examples, advice)
        if game.episode.metrics["success"] or trial == trials:
            return
        diagnosis = yield Ask((f"{as_text(lines_of(game.episode))}\n\n{DIAGNOSE}",))
        advice += f"\nYour note on failed attempt {trial}: {diagnosis.strip()}"
        game.restart()
