"""Policies that need no model: the oracle, whose return no policy beats, and a random one."""

import random
import re
from collections.abc import Sequence
from typing import Any

from reflectgym.actions import NEXT_MOVES, REVIEW_VERDICTS, VERDICTS, Call, Reflection, write_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.demonstrator import Demonstrator, seen_text
from reflectgym.episode import Due, Task
from reflectgym.io.cache import stable_number
from reflectgym.policies.rollout import Rollout, RolloutStore, recording_errors


class ScriptedPolicy:
    """A policy written as code. A subclass gives `name` and `act`."""

    name: str
    """The policy's name in a protocol."""

    def act(self, env: ToolEnv, generator: random.Random) -> str:
        """Choose the next action.

        Args:
            env: The environment that is playing the episode.
            generator: The source of any random choice. It is seeded for this episode.

        Returns:
            The action's text.
        """
        raise NotImplementedError

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, store: RolloutStore | None = None
    ) -> list[Rollout]:
        """Play one episode of each task.

        Args:
            env: The environment. It is not changed.
            tasks: The tasks.
            seed: Seeds the policy's random choices.
            store: Receives each rollout. Tasks that it already holds are not played again.

        Returns:
            The rollouts, in the order of the tasks.
        """
        store = store or RolloutStore()
        for index in store.left(tasks):
            session, generator = env.begin(tasks[index]), random.Random(stable_number(seed, index))
            with recording_errors(session):
                while not session.episode.stop:
                    session.step(self.act(session, generator))
            store.add(index, Rollout(session.episode))
        return store.in_order()

    def describe(self) -> dict[str, Any]:
        """Describe the policy for a protocol.

        Returns:
            Its name, under `policy`.
        """
        return {"policy": self.name}


class OraclePolicy(ScriptedPolicy):
    """A policy that knows the needs and the answer, and meets the needs through the real tools."""

    name = "oracle"

    def act(self, env: ToolEnv, generator: random.Random | None = None) -> str:
        return Demonstrator(env).oracle_action()


class RandomPolicy(ScriptedPolicy):
    """A policy that writes well-formed actions, and fills them with words that it has seen."""

    name = "random"

    def act(self, env: ToolEnv, generator: random.Random) -> str:
        if env.due == Due.REVIEW:
            return write_action(reflection=Reflection(generator.choice(REVIEW_VERDICTS), text="A guess."))
        words = re.findall(r"\w+", seen_text(env.episode)) or ["none"]
        reflection = Reflection(generator.choice(VERDICTS), generator.choice(NEXT_MOVES), "A guess.")
        due = reflection if env.due == Due.REFLECTION else None
        tools = list(env.toolbox.candidates.values())
        if not tools or generator.random() < 1 / env.steps_left:
            return write_action(reflection=due, thought="I will guess.", answer=generator.choice(words))
        spec = generator.choice(tools).spec
        call = Call(
            spec.name, {name: generator.choice(words) for name in spec.parameters.get("required", ())}
        )
        return write_action(reflection=due, thought="I will guess.", calls=[call])
