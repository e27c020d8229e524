"""Chameleon: one generation fixes a sequence of modules, which run over a shared cache. A solver ends it."""

from collections.abc import Sequence
from itertools import takewhile

from reflectgym.envs import ToolEnv
from reflectgym.policies.baselines.specialists import specialist_action, specs_of, step_unless_repeated
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot
from reflectgym.policies.history import ANSWER, chosen_actions, list_actions

INSTRUCTION = f"List the actions that will solve the task, in order, by name alone. End with {ANSWER}."


def chameleon(game: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    specs = specs_of(game)
    shots = [(f"Task: {e.question}", ", ".join([*(step.tool for step in e.steps), ANSWER])) for e in examples]
    instruction = f"{INSTRUCTION}\n{list_actions(specs.values())}"
    reply = yield Ask(few_shot(instruction, shots, [f"Task: {game.episode.task.question}"]))
    modules = list(takewhile(lambda name: name != ANSWER, chosen_actions(reply, specs)))
    for module in [*modules[: game.steps_left - 1], ANSWER]:
        if not game.episode.stop:
            step_unless_repeated(game, (yield from specialist_action(game, module, examples)))
