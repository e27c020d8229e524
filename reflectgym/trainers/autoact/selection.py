"""Tool selection: shown the library and the task, the meta-agent picks its tools."""

import json
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path

from reflectgym.envs.loop.context import describe_tool
from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.io.files import append_json_lines, read_json_values
from reflectgym.policies.agents.brief import Brief, Example
from reflectgym.policies.agents.history import named_actions
from reflectgym.policies.dialogue import Ask, ChatModel, whole_replies
from reflectgym.tools.sources import load_tools
from reflectgym.tools.tool import Tool
from reflectgym.trainers.autoact.stages import NothingMade, StageCounts

BALLOTS = 8  # each lists the library in another order, since small models favour what comes first
MAX_LIBRARY = 100


class Library:
    """The environment's tools, and those of `sources` that it doesn't have."""

    def __init__(self, own: Mapping[str, Tool], sources: Sequence[str]) -> None:
        self.specs = {name: tool.spec for name, tool in own.items()}
        self._source_of: dict[str, str] = {}
        for source in sources:
            for tool in load_tools(source):
                if tool.spec.name in self._source_of:
                    raise InputError(f"Two tools of algo.library are named {tool.spec.name}. Rename one.")
                if tool.spec.name not in own:
                    self.specs[tool.spec.name], self._source_of[tool.spec.name] = tool.spec, source

    def sources(self, names: Sequence[str]) -> tuple[str, ...]:
        """The sources of those named tools that the environment lacks."""
        return tuple(dict.fromkeys(self._source_of[name] for name in names if name in self._source_of))


def select_tools(
    folder: Path,
    model: ChatModel,
    brief: Brief,
    specs: Mapping[str, ToolSpec],
    count: int,
    seed: int,
    given: Sequence[str],
) -> StageCounts:
    """Add to the `given` tools by vote, one at a time, since a small model asked for more copies the list."""
    generator, chosen = random.Random(seed), dict.fromkeys(given, 0)
    while len(chosen) < count:
        left = [name for name in specs if name not in chosen]
        asks = [
            _ballot(brief, example, [specs[name] for name in generator.sample(left, len(left))])
            for example in islice(cycle(brief.examples), BALLOTS)
        ]
        replies = [reply for reply, _ in whole_replies(model, asks, seed)]
        append_json_lines(folder / "replies.jsonl", ({"reply": reply} for reply in replies))
        votes = Counter(name for reply in replies for name in named_actions(reply, left)[:1])
        if not votes:
            break
        chosen.update(votes.most_common(1))
    if len(chosen) == len(given) < count:
        raise NothingMade(
            "The meta-agent named no tool of the library. Try a larger model, or set algo.tools=[a,b,c]."
        )
    (folder / "tools.json").write_text(json.dumps([name for name in specs if name in chosen]))
    votes_for = {f"votes_{name}": number for name, number in chosen.items() if name not in given}
    return {"library": len(specs), "chosen": len(chosen), "from_examples": len(given), **votes_for}


def _ballot(brief: Brief, example: Example, specs: Sequence[ToolSpec]) -> Ask:
    lines = ["Tools:", *(describe_tool(spec, "compact") for spec in specs), ""]
    lines.append(f"The task is {brief.name}. {brief.description}")
    lines.append(f"Question: {example.question}")
    lines.append("Which one of the tools would you call to find the answer? Write only its name.")
    return Ask(("\n".join(lines),))


def read_selection(folder: Path) -> list[str]:
    """The names of the tools that a finished stage chose."""
    return read_json_values(folder / "tools.json")[0]
