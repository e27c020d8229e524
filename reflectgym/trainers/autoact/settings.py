"""Settings of AutoAct and FireAct. The defaults are the paper's, which the small budget shrinks."""

from dataclasses import dataclass, field

from reflectgym.errors import InputError, check_choice, check_range
from reflectgym.policies.agents.team import DIVISIONS
from reflectgym.retrievers.base import DEFAULT_ENCODER


@dataclass
class SynthesisSettings:
    name: str = ""
    teacher: str | None = None  # the model that makes the trajectories, or endpoint
    questions: int = 800  # each is attempted once
    trajectories: int = 200  # the most that are kept
    worked_examples: int = 0  # in the synthesis prompt
    temperature: float = 0.7  # of synthesis
    filter: bool = True  # keep only the correct trajectories
    epochs: int = 5
    batch_size: int = 4
    learning_rate: float = 1e-4
    stages_from: str | None = None  # a run whose stages are taken over wherever their inputs are the same

    def __post_init__(self) -> None:
        for name in ("questions", "trajectories", "epochs", "batch_size"):
            check_range(f"algo.{name}", getattr(self, name), 1)
        check_range("algo.worked_examples", self.worked_examples, 0)
        check_range("algo.temperature", self.temperature, 0, 100)
        check_range("algo.learning_rate", self.learning_rate, 0, 1)


@dataclass
class FireActSettings(SynthesisSettings):
    name: str = "fireact"
    worked_examples: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher:
            raise InputError(
                "FireAct learns from a stronger model. Set algo.teacher=NAME, or algo.teacher=endpoint."
            )


@dataclass
class AutoActSettings(SynthesisSettings):
    name: str = "autoact"
    description: str | None = None  # of the task, in place of the brief's
    meta_agent: str | None = None  # the model that writes questions and picks tools; None for model=
    per_round: int = 10  # questions asked for before the pool of examples grows
    tries: int = 5  # self-instruct stops after this many generations for each question wanted
    grounded: bool | None = False  # write questions from passages; None: wherever there is a search tool
    search_tool: str = "search"  # the tool that gives the passages
    encoder: str = DEFAULT_ENCODER  # finds near-duplicates among grounded questions
    similarity: float = 0.9  # the cosine from which a question is a near-duplicate
    library: list[str] = field(default_factory=lambda: ["calculator"])  # besides the environment's tools
    tool_count: int = 3
    tools: list[str] = field(default_factory=list)  # your choice, in place of the meta-agent's
    synthesis_steps: int = 15
    fine_tune: bool = True
    division: str = "roles"  # an adapter for each role; a single one; or tools: also one for each tool
    rounds: int = 1
    epsilon: float = 0.2  # these two are GRPO's, for train.steps above 0
    beta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("algo.division", self.division, DIVISIONS)
        for name in ("per_round", "tries", "tool_count", "rounds"):
            check_range(f"algo.{name}", getattr(self, name), 1)
        check_range("algo.synthesis_steps", self.synthesis_steps, 1, 1000)
        check_range("algo.similarity", self.similarity, 0, 1)
        check_range("algo.epsilon", self.epsilon, 0)
        check_range("algo.beta", self.beta, 0)
