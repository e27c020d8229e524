"""Chain of thought: one generation and no tools. It is also the closed-book control."""

from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot
from reflectgym.policies.history import write_move


def cot(game: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    instruction = f"Reason briefly from what you know. Then write Answer: and the answer. {game.answer_form}"
    shots = [(f"Task: {e.question}", f"{e.reasoning}\nAnswer: {e.answer}") for e in examples]
    reply = yield Ask(few_shot(instruction, shots, [f"Task: {game.episode.task.question}"]))
    game.step(write_move(reply.rpartition("Answer:")[0] or reply, None, reply))
