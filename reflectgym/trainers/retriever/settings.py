"""The retriever's training recipe."""

from dataclasses import dataclass

from reflectgym.errors import check_range


@dataclass
class RetrieverTraining:
    name: str = "retriever"
    generative_weight: float = 0.1  # 0 trains the dense branch alone
    calibration_weight: float = 0.3  # keeps the tools of training from burying tools that are added later
    temperature: float = 0.1
    epochs: int = 12
    min_steps: int = 200  # a small data set gets more epochs
    batch_size: int = 256
    learning_rate: float = 5e-3
    weight_decay: float = 0.05
    negatives: int = 1024  # tools drawn for each step, beside the batch's gold tools
    max_distractors: int = 5000  # how many tools that are never gold are encoded to serve as negatives
    levels: int = 3  # codewords a tool
    codes: int = 32  # the size of each level's codebook
    train_split: str | None = None  # by default train, or else dev, or else all
    held_out_queries: float = 0.0  # above 0, results are on this share of the train split, and not on test
    held_out_tools: float = 0.0  # likewise, with every query that needs one of this share of the gold tools

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        for name in (
            "generative_weight",
            "calibration_weight",
            "weight_decay",
            "negatives",
            "max_distractors",
            "min_steps",
        ):
            check_range(f"algo.{name}", getattr(self, name), 0)
        for name in ("epochs", "batch_size", "levels"):
            check_range(f"algo.{name}", getattr(self, name), 1)
        for name in ("held_out_queries", "held_out_tools"):
            check_range(f"algo.{name}", getattr(self, name), 0, 0.9)
        check_range("algo.codes", self.codes, 2)
        check_range("algo.temperature", self.temperature, 0.001)
        check_range("algo.learning_rate", self.learning_rate, 1e-8, 1)
