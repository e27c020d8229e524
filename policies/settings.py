"""Settings of policies and their adapters. They live apart so that reading them imports no torch."""

from dataclasses import dataclass, field

from reflectgym.errors import InputError, check_choice, check_range

TINY = "tiny"


@dataclass
class PolicySettings:
    name: str = "local"
    temperature: float = 0.0  # in evaluation; 0 is greedy
    max_action_tokens: int = 256
    max_tokens: int = 4096  # of a whole episode
    batch_size: int = 32  # episodes in play at once
    draft_tokens: int = 0  # the most tokens guessed ahead for one pass to check; it changes only the speed
    dtype: str = "float32"
    device: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_choice("policy", self.name, ("local", "oracle", "random"))
        check_choice("policy.dtype", self.dtype, ("float32", "bfloat16"))
        check_range("policy.temperature", self.temperature, 0, 100)
        check_range("policy.draft_tokens", self.draft_tokens, 0, 256)
        for name in ("max_action_tokens", "max_tokens", "batch_size"):
            check_range(f"policy.{name}", getattr(self, name), 1)


@dataclass
class LoraSettings:
    rank: int = 16
    alpha: float = 32
    targets: list[str] = field(default_factory=list)  # module names; empty for every linear layer

    def __post_init__(self) -> None:
        check_range("lora.rank", self.rank, 1)
        check_range("lora.alpha", self.alpha, 1e-6)
        if any(target.endswith("lm_head") for target in self.targets):
            raise InputError("TRL does not train a LoRA on lm_head. Take it out of lora.targets.")
