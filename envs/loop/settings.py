"""The settings that every environment has."""

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from reflectgym.envs.loop.faults import FaultSettings
from reflectgym.errors import InputError, check_range
from reflectgym.settings import Section, as_json, read_value, setting_types


@dataclass
class EnvSettings(Section):
    """The settings of the loop. An environment with settings of its own subclasses this."""

    section: ClassVar[str] = "env"

    reflection: Literal["step", "final", "both", "off"] = "step"
    """When the policy reflects: after each result, on its answer, at both times, or never."""
    context: Literal["compact", "full"] = "compact"
    """What observations show. `full` adds a plan, and the ten fields of context that the patent lists."""
    max_steps: int = 6
    """The most steps in an episode, from 1 to 1000. Each follow-up from the user gets as many again."""
    tool_timeout: float = 30.0
    """The seconds that one call may take."""
    result_chars: int = 2000
    """A longer result is summarised. The whole of it stays available as a variable."""
    k: int = 10
    """The most tools to offer. A larger pool is searched for this many candidates."""
    candidates: Literal["retrieved", "oracle"] = "retrieved"
    """`oracle` adds a task's gold tools to those that were retrieved."""
    faults: FaultSettings = field(default_factory=FaultSettings)
    """Faults to inject into calls."""
    system_prompt: str | None = None
    """Text that replaces the built-in instructions on the output format, reflection and when to stop.
    The tools and the task still follow it. Runs with different prompts can't be compared."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # A subclass declares a field again to change its default, and that drops the annotation's limits.
        for name in ("reflection", "context", "candidates"):
            read_value(setting_types(EnvSettings)[name], getattr(self, name), f"env.{name}")
        check_range("env.max_steps", self.step_limit(), 1, 1000)
        check_range("env.tool_timeout", self.tool_timeout, 0.001, 86400)
        check_range("env.result_chars", self.result_chars, 100)
        check_range("env.k", self.k, 1)
        if self.system_prompt is not None and not self.system_prompt.strip():
            raise InputError("env.system_prompt is blank. Give it text, or null for the built-in one.")

    def step_limit(self) -> int:
        """Work out the step limit. Override this if it follows from other settings.

        Returns:
            The most steps in an episode. It is not saved with a run, so it follows later changes.
        """
        return self.max_steps

    def for_protocol(self) -> dict[str, Any]:
        """Describe these settings for a run's protocol. Override this if one of them is not JSON.

        Returns:
            Each setting by name. `system_prompt` is left out unless it is set.
        """
        described = as_json(asdict(self))
        if self.system_prompt is None:
            del described["system_prompt"]
        return described
