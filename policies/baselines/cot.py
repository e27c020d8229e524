"""Chain of thought: reasoning and an answer, with no tools. It is also the closed-book control."""

from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot
from reflectgym.policies.history import marked_answer, write_move


def cot(game: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    instruction = f"Reason briefly from what you know. Then write Answer: and the answer. {game.answer_form}"
    shots = [(f"Task: {e.question}", f"{e.reasoning}\nAnswer: {e.answer}") for e in examples]
    turns = few_shot(instruction, shots, [f"Task: {game.episode.task.question}"])
    reasoning = reply = yield Ask(turns)
    if marked_answer(reply) is None:
        # Scoring a whole sentence as the answer would measure the format, and not what the model knows.
        reply = yield Ask((*turns, reasoning, f"Give the answer alone. {game.answer_form}"))
    game.step(write_move(reasoning.rpartition("Answer:")[0] or reasoning, None, reply))
