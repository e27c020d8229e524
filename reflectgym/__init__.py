"""RL environments for language models that use tools. Importing this registers them with Gymnasium."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reflectgym.actions import Action, Call, Reflection, parse_action, write_action
from reflectgym.episode import CallResult, Episode, Need, Status, Step, Stop, Task, ToolSpec
from reflectgym.errors import InputError, ReflectGymError, RewardError, ServiceError, ToolError
from reflectgym.registry import register_environments

if TYPE_CHECKING:
    from reflectgym.evaluation.compare.api import Comparison, compare
    from reflectgym.experiment.api import Run, evaluate, load_run, train

__all__ = [
    "Action",
    "Call",
    "CallResult",
    "Comparison",
    "Episode",
    "InputError",
    "Need",
    "ReflectGymError",
    "Reflection",
    "RewardError",
    "Run",
    "ServiceError",
    "Status",
    "Step",
    "Stop",
    "Task",
    "ToolError",
    "ToolSpec",
    "compare",
    "evaluate",
    "load_run",
    "parse_action",
    "train",
    "write_action",
]

register_environments()


def __getattr__(name: str) -> Any:
    """The API is imported at its first use, so that an environment alone loads quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "evaluation.compare" if name in ("compare", "Comparison") else "experiment"
    return getattr(import_module(f"reflectgym.{home}.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
