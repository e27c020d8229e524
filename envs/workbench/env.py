"""WorkBench: office tasks, scored on the state in which they leave the tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from reflectgym.actions import Call
from reflectgym.envs.data.env import DataSettings, UnsplitEnv
from reflectgym.envs.workbench.data import download_workbench, read_workbench
from reflectgym.envs.workbench.lookups import needs_a_check, next_call
from reflectgym.envs.workbench.office import Office
from reflectgym.envs.workbench.tools import FUNCTIONS, LOOK_UPS, office_tools
from reflectgym.episode import Need, Task
from reflectgym.errors import ToolError
from reflectgym.io.cache import fingerprint
from reflectgym.tools.documents import read_tools
from reflectgym.tools.tool import Tool, ToolResult


@dataclass
class WorkBenchSettings(DataSettings):
    """The settings of WorkBench."""

    max_steps: int = 20
    """The most steps in an episode."""
    result_chars: int = 4000
    """A longer result is summarised."""
    k: int = len(FUNCTIONS)
    """The most tools to offer. By default that is all of WorkBench's own."""
    extra_tools: str | None = None
    """A file of tool documents to hide the real tools among."""


class WorkBench(UnsplitEnv):
    """Office tasks. Each episode changes its own copy of the tables, and is scored on their final state."""

    Settings = WorkBenchSettings
    settings: WorkBenchSettings
    cannot_pose = "its tasks are scored on the final state"
    answer_form = (
        "Today is Thursday, 2023-11-30. Meetings fall between 9am and 6pm. "
        "When the work is done, or there is none to do, answer done."
    )

    def download(self) -> Path:
        return download_workbench()

    def read_tasks(self, path: Path) -> list[Task]:
        self.records, tasks = read_workbench(path)
        return tasks

    def prepare(self) -> None:
        super().prepare()
        source = self.settings.extra_tools
        self.distractors = [Tool(spec, _refuse) for spec in read_tools(source)] if source else []

    def carve_key(self, task: Task) -> str:
        return task.extra["template"]

    def describe_data(self) -> dict[str, Any]:
        labels = (task.extra["changes"] for task in self.all_tasks)
        return {"tables_and_labels_fingerprint": fingerprint([asdict(self.records), *labels])}

    def shared_tools(self) -> Iterable[Tool]:
        return self.distractors

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        self.office = Office(self.records)
        return office_tools(self.office)

    def grade(self, answer: str) -> dict[str, float]:
        return {"success": self.office.changes() == self.episode.task.extra["changes"]}

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        """One need at most, since gold may add the same row twice."""
        return super().needs_met(open_needs, call, result)[:1]

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        return call.name in LOOK_UPS

    def can_demonstrate(self, task: Task) -> bool:
        return bool(task.needs) and not needs_a_check(task.question)

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        made = [result.call for result in self.episode.results if not result.fault]
        return next_call(open_needs[0].call, self.records, self.episode.task.question, seen, made)

    def thought(self, call: Call) -> str:
        return "I must look that up first." if call.name in LOOK_UPS else "I have what this change needs."


def _refuse(**arguments: Any) -> NoReturn:
    raise ToolError("That service is not connected to this office. Use another tool.")
