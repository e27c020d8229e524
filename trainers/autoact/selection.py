"""Tool selection: shown the library and the task, the meta-agent picks its tools."""

import json
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from reflectgym.envs.context import describe_tool
from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.files import append_json_lines, read_json_values
from reflectgym.policies.brief import Brief
from reflectgym.policies.dialogue import Ask, ChatModel, whole_replies
from reflectgym.policies.history import named_actions
from reflectgym.tools.sources import load_tools
from reflectgym.tools.tool import Tool
from reflectgym.trainers.autoact.stages import NothingMade, Yield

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
        return tuple(dict.fromkeys(self._source_of[name] for name in names if name in self._source_of))


def select_tools(
    folder: Path, model: ChatModel, brief: Brief, specs: Mapping[str, ToolSpec], count: int, seed: int
) -> Yield:
    generator, asks = random.Random(seed), []
    for _ in range(BALLOTS):
        listed = [describe_tool(specs[name], "compact") for name in generator.sample(list(specs), len(specs))]
        lines = ["Tools:", *listed, "", f"The task is {brief.name}. {brief.description}"]
        lines += [f"Example: {example.question}" for example in brief.examples[:2]]
        lines.append(f"Which {count} of the tools are the most useful for this task? Write only their names.")
        asks.append(Ask(("\n".join(lines),)))
    replies = [reply for reply, _ in whole_replies(model, asks, seed)]
    append_json_lines(folder / "replies.jsonl", ({"reply": reply} for reply in replies))
    ballots = [list(dict.fromkeys(named_actions(reply, specs)))[:count] for reply in replies]
    votes = Counter(name for ballot in ballots for name in ballot)
    if not votes:
        raise NothingMade(
            "The meta-agent named no tool of the library. Try a larger model, or set algo.tools=[a,b,c]."
        )
    winners = dict(votes.most_common(count))
    (folder / "tools.json").write_text(json.dumps([name for name in specs if name in winners]))
    return {
        "library": len(specs),
        "chosen": len(winners),
        **{f"votes_{n}": v for n, v in votes.most_common()},
    }


def read_selection(folder: Path) -> list[str]:
    return read_json_values(folder / "tools.json")[0]
