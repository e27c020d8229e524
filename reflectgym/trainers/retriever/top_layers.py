"""An encoder whose top layers learn, through a LoRA. What the frozen layers below make of a text is kept."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from reflectgym.errors import InputError
from reflectgym.progress import note
from reflectgym.retrievers.encoder import Encoder, Pooling, Side, model_fingerprint, token_ids
from reflectgym.retrievers.trained import PROBE

TOKENS_A_PASS = 512  # an update has few texts, so larger passes would be mostly padding
MOST_KEPT_BYTES = 2**31  # texts beyond this go through every layer each time


class KeptStates:
    """The states that enter the first trained layer, by a text's tokens."""

    def __init__(self) -> None:
        self._states: dict[bytes, Tensor] = {}
        self._bytes = 0

    def of(self, texts: Sequence[Tensor]) -> Tensor | None:
        """The states of these texts, end to end, if all are kept."""
        found = [self._states.get(tokens.numpy().tobytes()) for tokens in texts]
        kept = [states for states in found if states is not None]
        return torch.cat(kept) if len(kept) == len(texts) else None

    def keep(self, texts: Sequence[Tensor], states: Tensor) -> None:
        """Keep the states of these texts, which are given end to end."""
        for tokens, own in zip(texts, states.split([len(tokens) for tokens in texts]), strict=True):
            if (key := tokens.numpy().tobytes()) not in self._states and self._bytes < MOST_KEPT_BYTES:
                self._states[key] = own.to("cpu", copy=True)
                self._bytes += own.nbytes


class TopLayers(Encoder):
    """A private copy of an encoder, for one thread. It has no dropout, so it starts as the original.

    Args:
        name: The name or the folder of the encoder.
        layers: How many of its last layers may learn, at most.
        kept: States that another copy with as many layers has kept.
    """

    def __init__(self, name: str, layers: int, kept: KeptStates | None = None) -> None:
        super().__init__(name)
        self.model.requires_grad_(False)
        self._stack = _stack_of_layers(name, self.model.transformers_model)
        self._frozen = max(0, len(self._stack) - layers)
        self.kept: KeptStates | None = None
        if self._frozen and self._can_skip_layers():
            self.kept = kept or KeptStates()
        elif self._frozen:
            note(f"{name} can't skip its frozen layers, so training is slower.")

    def add_lora(self, rank: int) -> dict[str, nn.Parameter]:
        """Put a LoRA on each linear map of the top layers, and return its weights."""
        transformer, top = self.model.transformers_model, set(self._stack[self._frozen :].modules())
        targets = [key for key, one in transformer.named_modules() if one in top and type(one) is nn.Linear]
        if not targets:
            raise InputError(f"{self.name} has no linear layers for a LoRA. Set algo.lora_epochs=0.")
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
        self._adapted = get_peft_model(transformer, config).eval()
        return {key: weight for key, weight in self.model.named_parameters() if weight.requires_grad}

    def merge_lora(self) -> None:
        """Add the LoRA into the weights. The model is then saved, and run, like any other."""
        self._adapted.merge_and_unload(safe_merge=True)
        self.fingerprint = model_fingerprint(self.model)

    def with_gradient(self, texts: Sequence[str], side: Side, pool: Pooling) -> Tensor:
        """Like `pooled`, and a loss on these vectors reaches the LoRA."""
        return self._pooled(texts, side, pool, TOKENS_A_PASS)

    def _forward(self, features: dict[str, Any]) -> dict[str, Tensor]:
        if (kept := self.kept) is None:
            return super()._forward(features)
        texts, present = token_ids(features), features["attention_mask"].bool()
        states = kept.of(texts)

        def enter(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            if states is None:
                kept.keep(texts, inputs[0][present])
                return inputs
            return torch.zeros_like(inputs[0]).index_put((present,), states.to(present.device)), *inputs[1:]

        layers = list(self._stack)
        with layers[self._frozen].register_forward_pre_hook(enter):
            del self._stack[: 0 if states is None else self._frozen]
            try:
                return super()._forward(features)
            finally:
                del self._stack[:]
                self._stack.extend(layers)

    def _can_skip_layers(self) -> bool:
        """Some models pass more than the states from layer to layer, as T5 does its position bias."""
        texts = [PROBE, PROBE * 2]
        whole = self.run(texts, "query")["sentence_embedding"]
        self.kept = KeptStates()
        try:
            self.run(texts, "query")
            return torch.allclose(self.run(texts, "query")["sentence_embedding"], whole, atol=1e-4)
        except (IndexError, RuntimeError, TypeError):
            return False
        finally:
            self.kept = None


def _stack_of_layers(name: str, transformer: Any) -> nn.ModuleList:
    count = getattr(transformer.config, "num_hidden_layers", None)
    for module in transformer.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(f"Can't find the layers of {name}, so it can't have a LoRA. Set algo.lora_epochs=0.")
