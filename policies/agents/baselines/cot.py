"""Chain of thought: reasoning and an answer, with no tools. It is also the closed-book control."""

from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.policies.agents.brief import Example
from reflectgym.policies.agents.history import marked_answer, write_move
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot


def cot(session: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    """Reason once, and answer."""
    instruction = (
        f"Reason briefly from what you know. Then write Answer: and the answer. {session.answer_form}"
    )
    shots = [(f"Task: {e.question}", f"{e.reasoning}\nAnswer: {e.answer}") for e in examples]
    turns = few_shot(instruction, shots, [f"Task: {session.episode.task.question}"])
    reasoning = reply = yield Ask(turns)
    if marked_answer(reply) is None:
        # Scoring a whole sentence as the answer would measure the format, and not what the model knows.
        reply = yield Ask((*turns, reasoning, f"Give the answer alone. {session.answer_form}"))
    session.step(write_move(reasoning.rpartition("Answer:")[0] or reasoning, None, reply))
