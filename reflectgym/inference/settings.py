"""Settings of a model and its LoRA. They live apart so that reading them imports no torch."""

from dataclasses import dataclass, field

from reflectgym.errors import InputError, check_range


@dataclass
class LoraSettings:
    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0  # in supervised training; RL turns it off
    targets: list[str] = field(default_factory=list)  # module names; empty for every linear layer
    depth: float = 1.0  # the share of the model's layers, from the top, that get a LoRA

    def __post_init__(self) -> None:
        check_range("lora.rank", self.rank, 1)
        check_range("lora.alpha", self.alpha, 1e-6)
        check_range("lora.dropout", self.dropout, 0, 0.9)
        check_range("lora.depth", self.depth, 0.01, 1)
        if any(target.endswith("lm_head") for target in self.targets):
            raise InputError("TRL does not train a LoRA on lm_head. Take it out of lora.targets.")
