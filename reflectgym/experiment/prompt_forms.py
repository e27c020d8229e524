"""A run's first message, taken apart so that it can be rebuilt for a new question without reflectgym."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.context import describe_tool
from reflectgym.envs.mixture import Mixture
from reflectgym.episode import Episode, Task, ToolSpec
from reflectgym.errors import InputError
from reflectgym.masking import mask
from reflectgym.policies.agents.baselines.react import react

SAMPLED_TASKS = 32  # Making a task's own tools may be costly, so only this many are looked at.


@dataclass(frozen=True)
class PromptForm:
    """The pieces of the first message in one environment."""

    env: str
    system_prompt: str
    before_tools: str
    before_question: str
    context: str
    tools: list[ToolSpec]
    """The pool, and the tool search if there is one."""
    offered: list[str]
    """The names that one task's prompt lists."""
    is_retrieved: bool
    differs_by_task: bool
    single_turn: bool

    def write(self, folder: Path) -> None:
        """Write `system_prompt.txt`, `tools.json` and `prompt.json`."""
        declarations = [
            {key: value for key, value in asdict(spec).items() if value or key == "parameters"}
            for spec in self.tools
        ]
        pieces = {
            "before_tools": self.before_tools,
            "tools": {spec.name: describe_tool(spec, self.context) for spec in self.tools},
            "offered": self.offered,
            "before_question": self.before_question,
        }
        files = {
            "system_prompt.txt": self.system_prompt,
            "tools.json": json.dumps(declarations, indent=2) + "\n",
            "prompt.json": json.dumps(pieces, indent=2) + "\n",
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_bytes(mask(text).encode())


def prompt_forms(env: ToolEnv, played: Sequence[Episode], as_react: bool) -> dict[str, PromptForm]:
    """The form of each kind of task, by the folder of the export that holds it.

    Args:
        env: The run's environment, on the split that it was scored on.
        played: The episodes that the run recorded. Their prompts must be those that `env` gives now.
        as_react: Whether the model was trained on ReAct's prompt, as in FireAct.

    Raises:
        InputError: The environment no longer gives the run's prompts.
    """
    parts: dict[str, list[Task]] = {}
    for task in env.tasks:
        parts.setdefault(task.tags["env"] if isinstance(env, Mixture) else "", []).append(task)
    recorded = {episode.task.id: episode.prompt for episode in played if episode.prompt}
    forms: dict[str, PromptForm] = {}
    for number, tasks in enumerate(parts.values(), 1):
        form = _form(env, tasks, recorded, as_react)
        folder = "prompts/" + re.sub(r"\W", "_", form.env) if len(parts) > 1 else "."
        forms[f"{folder}-{number}" if folder in forms else folder] = form
    return forms


def _form(env: ToolEnv, tasks: Sequence[Task], recorded: Mapping[str, str], as_react: bool) -> PromptForm:
    task = next((task for task in tasks if task.id in recorded), tasks[0])
    with closing(env.begin(task)) as session:
        prompt, instructions = session.episode.prompt, session.prompt_instructions()
        if recorded and recorded.get(task.id) != prompt:
            raise InputError(
                f"{session.name} no longer gives the prompts that the run recorded, so the export would not "
                "be the policy that was scored. Restore the run's tools, data and env. settings."
            )
        if as_react:
            prompt = next(react(session, ())).turns[0]
            instructions = prompt.partition("\nActions:\n")[0]
        offered = [tool.spec for tool in session.toolbox.candidates.values()]
        is_retrieved = session.toolbox.index is not None

    context = session.settings.context
    between = prompt[len(instructions) : len(prompt) - len(task.question)]
    heading = "\n" + between[1:].partition("\n")[0]
    listing = heading + "".join(f"\n{describe_tool(spec, context)}" for spec in offered)
    ending = between.removeprefix(listing)
    if instructions + listing + ending + task.question != prompt:
        raise InputError(f"{session.name} writes a prompt of its own, which an export can't describe.")

    sample = [task, *tasks[:: -(-len(tasks) // SAMPLED_TASKS)]]
    pools = [{name: tool.spec for name, tool in env.tool_pool(one).items()} for one in sample]
    tools: dict[str, ToolSpec] = {}
    for spec in [*(spec for pool in pools for spec in pool.values()), *offered]:
        tools.setdefault(spec.name, spec)
    return PromptForm(
        env=session.name,
        system_prompt=instructions,
        before_tools=heading,
        before_question=ending,
        context=context,
        tools=list(tools.values()),
        offered=[spec.name for spec in offered],
        is_retrieved=is_retrieved,
        differs_by_task=any(pool != pools[0] for pool in pools),
        single_turn=session.single_turn,
    )
