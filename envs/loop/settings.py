"""The settings that every environment has."""

from dataclasses import dataclass, field

from reflectgym.envs.loop.faults import FaultSettings
from reflectgym.errors import check_choice, check_range


@dataclass
class EnvSettings:
    reflection: str = "step"  # step, final, both or off
    context: str = "compact"  # or full: the patent's ten fields, and a plan
    max_steps: int = 6
    tool_timeout: float = 30.0  # seconds
    result_chars: int = 2000  # a longer result is summarised, and stays whole as a variable
    k: int = 10  # a larger pool of tools is searched for this many candidates
    candidates: str = "retrieved"  # oracle adds the gold tools
    faults: FaultSettings = field(default_factory=FaultSettings)

    def __post_init__(self) -> None:
        check_choice("env.reflection", self.reflection, ("step", "final", "both", "off"))
        check_choice("env.context", self.context, ("compact", "full"))
        check_choice("env.candidates", self.candidates, ("retrieved", "oracle"))
        check_range("env.max_steps", self.step_limit(), 1, 1000)
        check_range("env.tool_timeout", self.tool_timeout, 0.001, 86400)
        check_range("env.result_chars", self.result_chars, 100)
        check_range("env.k", self.k, 1)

    def step_limit(self) -> int:
        """A limit that follows from other settings is worked out here, so that no saved run freezes it."""
        return self.max_steps
