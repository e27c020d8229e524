"""Finding out whether the episodes of a user's environment share state that a tool changes."""

from contextlib import AbstractContextManager, nullcontext

from reflectgym.envs.loop.catalog import Catalog
from reflectgym.envs.loop.family import TaskFamily
from reflectgym.episode import Task
from reflectgym.tools.running import Scope
from reflectgym.tools.state.shared import Watch
from reflectgym.tools.state.variables import Variables, Walk
from reflectgym.tools.tool import Tool


class SharingGuard:
    """Stops the run when one episode's calls could change another episode's results."""

    def __init__(self, unplayed: TaskFamily) -> None:
        """`unplayed` is a copy of the environment that plays no episode, so all that it holds is shared."""
        self._unplayed, self._watch = unplayed, Watch()

    def around(self, catalog: Catalog, task: Task, tool: Tool, scope: Scope) -> AbstractContextManager[None]:
        """A context for one call, which raises an InputError if the call meets shared state."""
        kind = type(self._unplayed)
        package = kind.__module__.partition(".")[0]
        if package == "reflectgym" and tool.spec.name not in catalog.added:
            return nullcontext()  # Built-in tools share nothing, and those of `load_tools` watch themselves.

        def shared_variables() -> Variables:
            walk = Walk(package)
            if tool.spec.name in catalog.shared:
                return walk.over([tool.function])
            if kind.episode_tools.__module__.startswith("reflectgym."):
                return {}
            # What `episode_tools` makes is private. What it finds on the environment or the task is not.
            walk.read("task.extra", "", task.extra, task.extra)
            return walk.over([kind.episode_tools, self._unplayed])

        return self._watch.over(scope, shared_variables)
