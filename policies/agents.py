"""A policy made of an agent, which says what to ask at each point of an episode, and a chat model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from reflectgym.actions import without_thought
from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.errors import InputError
from reflectgym.policies.brief import Brief, Example, built_in_brief
from reflectgym.policies.dialogue import Ask, ChatModel, Dialogue, OutOfTokens, Rejected, ServerOverflow
from reflectgym.policies.rollout import Ledger, Rollout, Segment, recording_errors

Agent = Callable[[ToolEnv, Sequence[Example]], Dialogue]


@dataclass
class AgentPolicy:
    name: str
    agent: Agent
    model: ChatModel
    examples: int = 0  # the most worked examples to show
    brief: Brief | None = None  # None: the environment's own, if it has one
    supports: Mapping[str, Sequence[str]] = field(
        default_factory=dict
    )  # the values it allows of env settings
    protocol: Mapping[str, Any] = field(default_factory=dict)
    adapt: Callable[[ToolEnv], ToolEnv] = lambda env: env
    _most_shown: int = field(default=0, init=False)

    def describe(self) -> dict[str, Any]:
        """`worked_examples` is what was really shown, which the brief and the tools may have limited."""
        shown = {"worked_examples": self._most_shown, "brief": self.brief and self.brief.fingerprint}
        return {**self.model.describe(), "policy": self.name, **shown, **self.protocol}

    def check(self, env: ToolEnv) -> None:
        for setting, allowed in self.supports.items():
            if getattr(env.settings, setting) not in allowed:
                raise InputError(f"policy={self.name} needs env.{setting}={' or '.join(allowed)}.")

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, ledger: Ledger | None = None
    ) -> list[Rollout]:
        self.check(env)
        env, ledger, episodes = self.adapt(env), ledger or Ledger(), {}

        def dialogue(index: int) -> Dialogue:
            game = env.begin(tasks[index])
            examples = self._examples(game)  # `describe` counts them, also of a task that was played before
            if index in ledger.done:
                return
            with recording_errors(game):
                try:
                    yield from _relayed(game, self.agent(game, examples))
                except (OutOfTokens, ServerOverflow):
                    game.end(Stop.TOKEN_BUDGET)
                except Rejected:
                    game.end(Stop.REJECTED)
                if not game.episode.stop:
                    game.end(Stop.STEP_LIMIT)  # the method has made all the moves that it allows itself
            episodes[index] = game.episode

        def on_done(index: int, segments: list[Segment]) -> None:
            if index in episodes:
                ledger.add(index, Rollout(episodes[index], segments))

        self.model.converse([dialogue(index) for index in range(len(tasks))], seed, on_done)
        return ledger.in_order()

    def _examples(self, game: ToolEnv) -> list[Example]:
        brief = self.brief or built_in_brief(game.name)
        shown = brief.worked(game)[: self.examples] if brief else []
        self._most_shown = max(self._most_shown, len(shown))
        return shown


def plain_transcript(game: ToolEnv, _: Sequence[Example]) -> Dialogue:
    """The agent of `policy=endpoint`: the model reads what `policy=local` reads."""
    turns = [game.episode.prompt]
    while not game.episode.stop:
        tools = tuple(tool.spec for tool in game.toolbox.candidates.values())
        action = yield Ask(tuple(turns), tools=tools, keeps_thought=True)
        turns += [action, game.step(action)[0]]


def _relayed(game: ToolEnv, dialogue: Dialogue) -> Dialogue:
    """Each ask gets its step's number. An agent that reads plain lines never sees a draft."""
    with suppress(StopIteration):
        ask = next(dialogue)
        while True:
            reply = yield replace(ask, step=len(game.episode.steps))
            ask = dialogue.send(reply if ask.keeps_thought else without_thought(reply))
