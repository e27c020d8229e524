"""Settings of a model and its LoRA. They live apart so that reading them imports no torch."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from reflectgym.errors import InputError
from reflectgym.settings import Positive, Section


@dataclass
class InferenceSettings(Section):
    """How a model is loaded and sampled from. These are some of the `policy.KEY=` settings."""

    section: ClassVar[str] = "policy"

    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    """The sampling temperature in evaluation. 0 is greedy. RL samples at `train.temperature`."""
    max_action_tokens: Positive = 256
    """The most tokens in one action. A longer action is cut, and read as it stands."""
    max_tokens: Positive = 4096
    """The most tokens in a whole episode. The model's context length also bounds it."""
    batch_size: Positive = 32
    """How many episodes are in play at once."""
    engine: Literal["auto", "builtin", "transformers", "vllm"] = "auto"
    """What samples the tokens. `auto` is `transformers` where a GPU and the model suit it, else `builtin`."""
    draft_tokens: Annotated[int, Field(ge=0, le=256)] = 0
    """The most tokens that the built-in engine guesses ahead, for one pass to check."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the model's weights."""
    device: str = "auto"
    """A torch device, such as `cpu` or `cuda`. `auto` is `cuda` where that is available."""
    trust_remote_code: bool = False
    """Whether to run the code that comes with a model."""


@dataclass(frozen=True)
class VllmSettings:
    """Where vLLM runs. These come from the `train.vllm` settings."""

    url: str | None = None  # None runs it in this process
    memory: float = 0.3
    tensor_parallel: int = 1


@dataclass
class LoraSettings(Section):
    """The LoRA adapter that training adds to the model."""

    section: ClassVar[str] = "lora"

    enabled: bool = True
    """`false` fine-tunes every weight, in float32, at a tenth of each default learning rate."""
    rank: Positive = 16
    """The rank of each layer's update."""
    alpha: Annotated[float, Field(ge=1e-6)] = 32.0
    """Each update is scaled by `alpha / rank`."""
    dropout: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """The dropout in supervised training. RL turns it off."""
    targets: list[str] = field(default_factory=list)
    """The names of the modules that get a LoRA. An empty list means every linear layer."""
    depth: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The share of the model's layers, from the top, that get a LoRA."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(target.endswith("lm_head") for target in self.targets):
            raise InputError("TRL does not train a LoRA on lm_head. Take it out of lora.targets.")
