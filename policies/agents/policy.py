"""A policy made of an agent, which says what to ask at each point of an episode, and a chat model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from reflectgym.actions import without_thought
from reflectgym.envs import ToolEnv
from reflectgym.episode import Stop, Task
from reflectgym.errors import InputError
from reflectgym.inference.tokens import Segment
from reflectgym.policies.agents.brief import Brief, Example, built_in_brief
from reflectgym.policies.dialogue import Ask, ChatModel, Dialogue, OutOfTokens, Rejected, ServerOverflow
from reflectgym.policies.rollout import Rollout, RolloutStore, recording_errors

Agent = Callable[[ToolEnv, Sequence[Example]], Dialogue]


@dataclass
class AgentPolicy:
    """A policy whose agent writes the prompts, and whose chat model replies to them."""

    name: str
    agent: Agent
    model: ChatModel
    examples: int = 0
    """The most worked examples to show."""
    brief: Brief | None = None
    """The source of worked examples. None is the environment's built-in brief, if it has one."""
    supports: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The values that the agent allows for some of the environment's settings."""
    protocol: Mapping[str, Any] = field(default_factory=dict)
    """What `describe` adds to a protocol."""
    adapt: Callable[[ToolEnv], ToolEnv] = lambda env: env
    """Makes the copy of an environment that the agent plays in."""
    converses: bool = True
    """Whether the agent goes on when the user writes again."""
    _most_shown: int = field(default=0, init=False)

    def describe(self) -> dict[str, Any]:
        """Describe the policy for a protocol. `worked_examples` counts those that were really shown."""
        shown = {"worked_examples": self._most_shown, "brief": self.brief and self.brief.fingerprint}
        return {**self.model.describe(), "policy": self.name, **shown, **self.protocol}

    def check(self, env: ToolEnv) -> None:
        """Raise an InputError if the environment has a setting that this agent would ignore."""
        if env.has_system_prompt and self.agent is not plain_transcript:
            raise InputError(
                f"policy={self.name} writes its own prompts, so it can't use env.system_prompt. "
                "Set env.system_prompt=null, or use policy=local or policy=endpoint."
            )
        if env.has_follow_ups and not self.converses:
            raise InputError(
                f"policy={self.name} answers one question, and the user of {env.name} writes several times. "
                "Use policy=local, endpoint, react or reflexion."
            )
        for setting, allowed in self.supports.items():
            if getattr(env.settings, setting) not in allowed:
                raise InputError(f"policy={self.name} needs env.{setting}={' or '.join(allowed)}.")

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, store: RolloutStore | None = None
    ) -> list[Rollout]:
        """Play one episode of each task that `store` lacks, and return all the rollouts in order."""
        self.check(env)
        env, store, episodes = self.adapt(env), store or RolloutStore(), {}

        def dialogue(index: int) -> Dialogue:
            session = env.begin(tasks[index])
            # This comes first, because `describe` also counts the examples of tasks that were played before.
            examples = self._examples(session)
            if index in store.done:
                return
            with recording_errors(session):
                try:
                    yield from _relayed(session, self.agent(session, examples))
                except (OutOfTokens, ServerOverflow):
                    session.end(Stop.TOKEN_BUDGET)
                except Rejected:
                    session.end(Stop.REJECTED)
                if not session.episode.stop:
                    session.end(Stop.STEP_LIMIT)  # the method has made all the moves that it allows itself
            episodes[index] = session.episode

        def on_done(index: int, segments: list[Segment]) -> None:
            if index in episodes:
                store.add(index, Rollout(episodes[index], segments))

        self.model.converse([dialogue(index) for index in range(len(tasks))], seed, on_done)
        return store.in_order()

    def _examples(self, session: ToolEnv) -> list[Example]:
        brief = self.brief or built_in_brief(session.name)
        shown = brief.worked(session)[: self.examples] if brief else []
        self._most_shown = max(self._most_shown, len(shown))
        return shown


def plain_transcript(session: ToolEnv, _: Sequence[Example]) -> Dialogue:
    """The agent of `policy=endpoint`: the model reads what `policy=local` reads."""
    turns = [session.episode.prompt]
    while not session.episode.stop:
        tools = tuple(tool.spec for tool in session.toolbox.candidates.values())
        action = yield Ask(tuple(turns), tools=tools, keeps_thought=True)
        turns += [action, session.step(action)[0]]


def _relayed(session: ToolEnv, dialogue: Dialogue) -> Dialogue:
    """Pass on an agent's asks with their step numbers, and its replies without a model's thought."""
    with suppress(StopIteration):
        ask = next(dialogue)
        while True:
            reply = yield replace(ask, step=len(session.episode.steps))
            ask = dialogue.send(reply if ask.keeps_thought else without_thought(reply))
