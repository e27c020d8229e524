"""Running many sequences through a Hugging Face model as one row of tokens, with no padding.

Every layer but attention treats tokens alone, so only attention needs to know which tokens belong together.
A `Layout` tells it. Called without one, the model behaves as it always did.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from reflectgym.inference.adapters import Model

IMPLEMENTATION = "reflectgym_sdpa"

Numbers = Sequence[int] | Tensor


class Layout(Protocol):
    """Says which tokens of a packed row attend to which."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Compute one layer's attention. Each tensor, and the result, is [heads, tokens, head size]."""
        ...


def is_packed(model: Model) -> bool:
    """Whether `enable_packing` has switched the model to packed attention."""
    return model.config._attn_implementation == IMPLEMENTATION


def enable_packing(model: Model) -> str | None:
    """Switch a model to packed attention, or return why that would not be exact."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if unusual := kinds - {"full_attention", "attention"}:
        return f"it has {', '.join(sorted(unusual))} layers"
    if not kinds and getattr(config, "sliding_window", None):
        return "it has a sliding window"
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return "its attention is of its own kind"
    model.set_attn_implementation(IMPLEMENTATION)
    probe = _Probe()
    try:
        with torch.no_grad():
            run_packed(model, [0], [0], [0], probe)
    except (NotImplementedError, TypeError):
        probe.layers.clear()
    if probe.layers != list(range(config.num_hidden_layers)):
        model.set_attn_implementation("sdpa")
        return "not all its layers are plain attention"
    return None


def run_packed(model: Model, ids: Numbers, positions: Numbers, keep: Numbers, layout: Layout) -> Tensor:
    """Run one packed row, and return the logits at the indices `keep`, as [len(keep), vocabulary]."""
    device = next(model.parameters()).device
    return model(
        input_ids=torch.as_tensor(ids, device=device)[None],
        position_ids=torch.as_tensor(positions, device=device)[None],
        # A 4D mask is passed through untouched, which stops the model from building its own.
        attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
        logits_to_keep=torch.as_tensor(keep, device=device),
        use_cache=False,
        layout=layout,
    ).logits.squeeze(0)


def attend_to_prefix(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention where the queries are the last tokens of the keys' sequence."""
    (heads, queries, size), (key_heads, keys, _) = query.shape, key.shape
    if queries == keys and query.is_cpu:
        return scaled_dot_product_attention(
            query[None], key[None], value[None], is_causal=True, scale=scale, enable_gqa=True
        )[0]
    if queries > 1 and not query.is_cpu:
        return attend_without_mask(query, key, value, scale)
    # Heads that share keys act as several queries of one head, so the keys are read once.
    mask = None
    if queries > 1:
        future = query.new_full((heads // key_heads, queries, keys), -torch.inf)
        mask = future.triu_(keys - queries + 1).flatten(0, 1)
    grouped = query.reshape(1, key_heads, -1, size)
    output = scaled_dot_product_attention(grouped, key[None], value[None], mask, scale=scale)
    return output.reshape(heads, queries, -1)


def attend_without_mask(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The same on a GPU, where a mask would rule out flash attention and be kept for each layer."""
    # In float32, the fused kernel needs a key for every head.
    keys, values = (one.repeat_interleave(len(query) // len(key), 0)[None] for one in (key, value))
    causal = causal_lower_right(query.shape[1], key.shape[1])
    return scaled_dot_product_attention(query[None], keys, values, causal, scale=scale)[0]


class _Probe:
    def __init__(self) -> None:
        self.layers: list[int] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self.layers.append(layer)
        return attend_to_prefix(query, key, value, scale)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if any(options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux", "position_bias")):
        raise NotImplementedError("Packed attention is plain causal attention.")
    output = layout.attend(module.layer_idx, query[0], key[0], value[0], options.get("scaling"))
    return output.transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
