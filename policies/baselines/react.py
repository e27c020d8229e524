"""ReAct: one model writes thought and action, reads the observation, and goes on."""

from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot


def react(game: ToolEnv, examples: Sequence[Example], advice: str = "") -> Dialogue:
    """With no examples and no advice, the model reads exactly the environment's own transcript."""
    episode = game.episode
    instruction = episode.prompt.removesuffix(f"\nTask: {episode.task.question}")
    shots = [transcript(example.episode(game))[:-1] for example in examples]
    while not episode.stop:
        task, *rest = transcript(episode)
        tools = tuple(tool.spec for tool in game.toolbox.candidates.values())
        game.step((yield Ask(few_shot(instruction, shots, [task + advice, *rest]), tools=tools)))


def transcript(episode: Episode) -> list[str]:
    turns = (turn for step in episode.steps for turn in (step.action.text, step.observation))
    return [f"Task: {episode.task.question}", *turns]
