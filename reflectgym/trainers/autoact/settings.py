"""Settings of AutoAct and FireAct. The sizes are the paper's, which the small budget shrinks."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from reflectgym.errors import InputError, check_choice
from reflectgym.retrievers.base import DEFAULT_ENCODER
from reflectgym.settings import Count, NonNegative, Positive, Section, Share


@dataclass
class SynthesisSettings(Section):
    """The settings that AutoAct and FireAct share."""

    section: ClassVar[str] = "algo"

    name: str = ""
    """The method's name."""
    teacher: str | None = None
    """The model that makes the trajectories, or `endpoint`."""
    questions: Positive = 800
    """The number of questions."""
    attempts: Positive = 1
    """The attempts at each question. At most one of them is kept."""
    trajectories: Positive = 200
    """The most trajectories to keep."""
    worked_examples: Count = 0
    """The number of worked examples in the prompt that makes trajectories."""
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.7
    """The temperature at which trajectories are sampled."""
    filter: bool = True
    """Whether to keep only the correct trajectories."""
    epochs: Positive = 5
    """The passes of fine-tuning over the kept trajectories."""
    batch_size: Positive = 4
    """The sequences in one update of fine-tuning."""
    learning_rate: Share = 1e-4
    """The peak learning rate of fine-tuning."""
    stages_from: str | None = None
    """A run whose stages are taken over wherever their inputs are the same."""


@dataclass
class FireActSettings(SynthesisSettings):
    """FireAct: fine-tuning on a stronger model's correct ReAct trajectories."""

    name: str = "fireact"
    """The method's name."""
    worked_examples: Count = 2
    """The number of worked examples that the teacher is shown."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher:
            raise InputError(
                "FireAct learns from a stronger model. Set algo.teacher=NAME, or algo.teacher=endpoint."
            )


@dataclass
class AutoActSettings(SynthesisSettings):
    """AutoAct: a model writes its own questions and trajectories, and is fine-tuned into a team."""

    name: str = "autoact"
    """The method's name."""
    description: str | None = None
    """A description of the task, in the place of the brief's."""
    meta_agent: str | None = None
    """The model that writes questions and picks tools. By default it is `model`."""
    per_round: Positive = 10
    """The questions that are asked for before the pool of examples grows."""
    tries: Positive = 5
    """Self-instruct stops after this many generations for each question that is wanted."""
    grounded: bool | None = None
    """Whether to write questions from passages. None does so wherever there is a search tool."""
    kinds: list[str] = field(default_factory=list)
    """The kinds of grounded question: `single`, `bridge`, `comparison`, `yes_no`. By default, the task's."""
    attempts: Positive = 4
    """The attempts at each question. At most one of them is kept."""
    guided_attempts: Count = 4
    """Further attempts at an unsolved two-page question, in which the searches are made for the model."""
    demonstrations: bool = True
    """Whether a two-page question that no attempt solves is demonstrated, with its self-made answer."""
    reviews: Literal["hindsight", "own"] = "hindsight"
    """`hindsight` teaches the true verdicts on right and wrong attempts, `own` the kept ones' reviews."""
    search_tool: str = "search"
    """The tool that gives the passages."""
    encoder: str = DEFAULT_ENCODER
    """The encoder that finds near-duplicates among grounded questions."""
    similarity: Share = 0.9
    """The cosine from which a question is a near-duplicate."""
    library: list[str] = field(default_factory=lambda: ["calculator"])
    """Sources of tools to choose from, besides the environment's own."""
    tool_count: Positive = 3
    """The number of tools that the meta-agent picks."""
    tools: list[str] = field(default_factory=list)
    """Your choice of tools, in the place of the meta-agent's."""
    synthesis_steps: Annotated[int, Field(ge=1, le=1000)] = 15
    """The most steps in a trajectory."""
    fine_tune: bool = True
    """Whether to train adapters. Without them the team is only prompted."""
    division: Literal["roles", "single", "tools"] = "roles"
    """`roles` trains an adapter for each role, `single` one for all, and `tools` also one for each tool."""
    rounds: Positive = 1
    """The rounds of questions, trajectories and fine-tuning. The team makes later rounds' trajectories."""
    epsilon: NonNegative = 0.2
    """GRPO's clipping range, for `train.steps` above 0."""
    beta: NonNegative = 0.0
    """GRPO's weight of the KL penalty, for `train.steps` above 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind in self.kinds:
            check_choice("algo.kinds", kind, ("single", "bridge", "comparison", "yes_no"))
