"""RL environments for language models that use tools. Importing this registers them with Gymnasium."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reflectgym.actions import Action, Call, Reflection, parse_action, write_action
from reflectgym.episode import CallResult, Episode, FollowUp, Need, Status, Step, Stop, Task, ToolSpec
from reflectgym.errors import InputError, ReflectGymError, RewardError, ServiceError, ToolError
from reflectgym.registry import register_environments

if TYPE_CHECKING:
    from reflectgym.evaluation.compare.api import Comparison, compare
    from reflectgym.experiment.api import Run, evaluate, load_run, train
    from reflectgym.policies.endpoint.judge import Judge
    from reflectgym.rewards.calling import batched

__all__ = [
    "Action",
    "Call",
    "CallResult",
    "Comparison",
    "Episode",
    "FollowUp",
    "InputError",
    "Judge",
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
    "batched",
    "compare",
    "evaluate",
    "load_run",
    "parse_action",
    "train",
    "write_action",
]

_HOMES = {
    **dict.fromkeys(("compare", "Comparison"), "evaluation.compare.api"),
    "Judge": "policies.endpoint.judge",
    "batched": "rewards.calling",
}

register_environments()


def __getattr__(name: str) -> Any:
    """The API is imported at its first use, so that an environment alone loads quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"reflectgym.{_HOMES.get(name, 'experiment.api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
