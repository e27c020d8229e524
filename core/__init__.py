"""RL environments for language models that use tools. Importing this registers them with Gymnasium."""

from reflectgym.actions import Action, Call, Reflection, parse_action, write_action
from reflectgym.episode import CallResult, Episode, Need, Status, Step, Stop, Task, ToolSpec
from reflectgym.errors import InputError, ReflectGymError, RewardError, ServiceError, ToolError
from reflectgym.registry import register_environments

__all__ = [
    "Action",
    "Call",
    "CallResult",
    "Episode",
    "InputError",
    "Need",
    "ReflectGymError",
    "Reflection",
    "RewardError",
    "ServiceError",
    "Status",
    "Step",
    "Stop",
    "Task",
    "ToolError",
    "ToolSpec",
    "parse_action",
    "write_action",
]

register_environments()
