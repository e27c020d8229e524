"""Which models transformers' continuous batching serves exactly. It takes others too, and gets them wrong."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching.cache import hook_cached_tensor_meta

from reflectgym.inference.adapters import Model
from reflectgym.inference.attention import is_packed
from reflectgym.inference.merging import base_of, merged_copy

WIDEST_HEAD = 256
_PROBE = "reflectgym_probe"

_probed: WeakKeyDictionary[Model, str | None] = WeakKeyDictionary()


def obstacle(model: Model) -> str | None:
    """Why continuous batching can't serve this model, if it can't."""
    base, config = base_of(model), model.config.get_text_config()
    if unusual := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(unusual))} layers"
    if getattr(model, "is_quantized", False):
        return "its weights are quantised"
    is_plain = is_packed(model) or model.config._attn_implementation == "sdpa"
    extras = (getattr(config, name, None) for name in ("attn_logit_softcapping", "kv_lora_rank"))
    if not (is_plain and model.is_backend_compatible()) or any(extras):
        return "its attention is of its own kind"
    angles = str(getattr(config, "rope_parameters", ""))
    if "dynamic" in angles or "longrope" in angles:
        return "its rotary angles follow the longest episode of a pass, which would change the others"
    if base not in _probed:  # this is first asked as the model is loaded, before any sharding
        _probed[base] = _probe(model)
    return _probed[base]


def _probe(model: Model) -> str | None:
    if not _caches_plainly(base_of(model)):
        return "its layers keep their keys and values in a way of their own"
    if not _informs_attention(model):
        return "its layers don't tell attention where a sequence or a window starts"
    return None


def _caches_plainly(model: Model) -> bool:
    """Run the library's own probe, and see that every layer caches heads that flash attention takes."""
    try:
        layers = hook_cached_tensor_meta(model, num_tokens=2)
    except (TypeError, AttributeError):
        return False
    sizes = [{shape[-1] for shape, *_ in tensors} for tensors in layers.values()]
    is_whole = len(layers) == model.config.get_text_config().num_hidden_layers
    return is_whole and all(len(own) == 1 and max(own) <= WIDEST_HEAD for own in sizes)


@torch.no_grad()
def _informs_attention(model: Model) -> bool:
    """There is no mask, so each layer must pass on the batch's options, and add its own window."""
    plain, config = merged_copy(model), model.config.get_text_config()
    plain.config._attn_implementation = _PROBE
    told: list[int | None] = []
    plain(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False, windows_told=told)
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return told == [window if kind == "sliding_attention" else None for kind in kinds]


def _note_window(_: Any, query: Tensor, *others: Any, **options: Any) -> tuple[Tensor, None]:
    options.get("windows_told", []).append(options.get("sliding_window"))
    return query.transpose(1, 2), None


AttentionInterface.register(_PROBE, _note_window)
