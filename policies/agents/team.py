"""AutoAct's group planning: one role names an action, another fills it in, and a third reviews the answer."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from reflectgym.actions import Call, write_action
from reflectgym.envs import ToolEnv
from reflectgym.episode import Due, Episode, ToolSpec
from reflectgym.errors import InputError
from reflectgym.inference.tokens import DEFAULT_ADAPTER
from reflectgym.io.files import read_text, write_atomically
from reflectgym.policies.agents import history
from reflectgym.policies.agents.brief import Brief, Example
from reflectgym.policies.agents.history import ANSWER, PLAN, REFLECT, TOOL, WORLD, Line
from reflectgym.policies.agents.policy import AgentPolicy
from reflectgym.policies.dialogue import Ask, ChatModel, Dialogue
from reflectgym.tools.sources import load_tools

FILE = "team.json"
UNTRAINED = "untrained"


def role_instructions(brief: Brief, tools: Sequence[ToolSpec], answer_form: str) -> dict[str, str]:
    """The text that starts each role's prompt, by role."""
    actions = history.list_actions(tools)
    return {
        PLAN: f"{brief.description}\nYou plan. Write Thought: and one sentence, then Action: and a name.\n"
        + actions,
        TOOL: "You fill in the last action. For a tool, write Arguments: and a JSON object. "
        f"For {ANSWER}, write Answer: and the answer. {answer_form}\n{actions}",
        REFLECT: history.REVIEW_INSTRUCTION,
    }


@dataclass(frozen=True)
class Team:
    """A team's prompts and tools. They are saved with its adapters, which were trained on them."""

    instructions: dict[str, str]  # by role; a team that doesn't reflect has two
    tools: tuple[str, ...]
    library: tuple[str, ...]  # the sources of those that the environment doesn't have
    division: str  # a value of `algo.division`, or UNTRAINED

    @classmethod
    def read(cls, folder: Path) -> "Team":
        """Read the team that was saved in an adapter's folder."""
        if not (folder / FILE).is_file():
            raise InputError(
                f"{folder} holds no team. Train one with algo=autoact, or finish with resume=true."
            )
        try:
            return TypeAdapter(cls).validate_json(read_text(folder / FILE))
        except ValidationError as error:
            raise InputError(f"{folder / FILE} is damaged: {error.errors()[0]['msg']}.") from error

    def write(self, folder: Path) -> None:
        """Save the team in an adapter's folder."""
        folder.mkdir(exist_ok=True)
        write_atomically(folder / FILE, json.dumps(asdict(self), indent=2) + "\n")

    @property
    def adapters(self) -> list[str]:
        """The names of the team's trained adapters."""
        names = (self.adapter(role, action) for role in self.instructions for action in (*self.tools, ANSWER))
        return [] if self.division == UNTRAINED else list(dict.fromkeys(names))

    def adapter(self, role: str, action: str) -> str:
        """The name of the adapter that plays a role for an action."""
        if self.division in ("single", UNTRAINED):
            return DEFAULT_ADAPTER
        return "tool_" + re.sub(r"\W", "_", action) if (self.division, role) == ("tools", TOOL) else role

    def equip(self, env: ToolEnv) -> ToolEnv:
        """A copy of the environment that offers only the team's tools."""
        return env.with_tools(self.tools, [tool for source in self.library for tool in load_tools(source)])

    def policy(self, model: ChatModel, examples: int = 0, brief: Brief | None = None) -> AgentPolicy:
        """The team as a policy. Only an untrained team is shown worked examples."""
        reviews = ("final", "off") if REFLECT in self.instructions else ("off",)
        return AgentPolicy(
            "team",
            self.plan_together,
            model,
            examples if self.division == UNTRAINED else 0,
            brief,
            supports={"reflection": reviews, "context": ("compact",)},
            protocol={"division": self.division, "team_tools": list(self.tools)},
            adapt=self.equip,
        )

    def plan_together(self, session: ToolEnv, examples: Sequence[Example]) -> Dialogue:
        """Play an episode. In each step one role names an action, and another fills it in."""
        shown = [history.lines_of(example.episode(session)) for example in examples]
        while not session.episode.stop:
            specs = {name: tool.spec for name, tool in session.toolbox.candidates.items()}
            lines = history.lines_of(session.episode)
            if session.due == Due.REVIEW:
                session.step(history.write_review((yield self._ask(REFLECT, lines, shown))))
                continue
            thought, action, _ = history.read_plan((yield self._ask(PLAN, lines, shown)), [*specs, ANSWER])
            if action in (*specs, ANSWER):
                reply = yield self._ask(TOOL, [*lines, history.plan_line(thought, action)], shown)
                session.step(history.write_move(thought, specs.get(action), reply))
            else:
                session.step(write_action(thought=thought, calls=[Call(action)] if action else ()))

    def sft_examples(self, episode: Episode) -> Iterator[tuple[Ask, Line]]:
        """A trajectory cut by role: what each would have been asked, and the line that it should write."""
        lines = history.lines_of(episode)
        for index, line in enumerate(lines):
            never_asked = line.speaker == TOOL and line.action not in (*self.tools, ANSWER)
            if line.speaker != WORLD and not never_asked:
                yield self._ask(line.speaker, lines[:index], ()), line

    def _ask(self, role: str, lines: Sequence[Line], shown: Sequence[Sequence[Line]]) -> Ask:
        turns = history.prompt(self.instructions[role], shown, lines, role)
        return Ask(turns, self.adapter(role, lines[-1].action))
