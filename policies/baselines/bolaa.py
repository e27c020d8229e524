"""BOLAA: at each step a controller picks a specialist, which writes its one kind of action."""

from collections.abc import Sequence

from reflectgym.actions import write_action
from reflectgym.envs import ToolEnv
from reflectgym.policies.baselines.specialists import (
    decisions,
    record,
    repeats_last_call,
    specialist_action,
    specs_of,
)
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot
from reflectgym.policies.history import ANSWER, chosen_actions, lines_of, list_actions

INSTRUCTION = f"Name the next action, and write nothing else. Choose {ANSWER} once the results hold it."
QUESTION = "\nNext action?"


def bolaa(game: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    """A small controller never chooses to answer, so the last step and a repeated call do it instead."""
    shots = [(before + QUESTION, line.action) for before, line in decisions(game, examples)]
    while not game.episode.stop and game.steps_left > 1:
        specs = specs_of(game)
        instruction = f"{INSTRUCTION}\n{list_actions(specs.values())}"
        reply = yield Ask(few_shot(instruction, shots, [record(lines_of(game.episode)) + QUESTION]))
        chosen = chosen_actions(reply, specs)
        action = (yield from specialist_action(game, chosen[0], examples)) if chosen else None
        if action and repeats_last_call(game, action):
            break
        game.step(action or write_action(thought=reply))
    if not game.episode.stop:
        game.step((yield from specialist_action(game, ANSWER, examples)))
