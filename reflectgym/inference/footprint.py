"""How much memory a key-value cache takes, and how large a one a device has room for."""

import torch

from reflectgym.inference.adapters import Model

CACHE_SHARE = 0.5  # of a GPU's free memory. The rest is for activations, and for tools that use the GPU
HOST_CACHE_BYTES = 2 << 30


def cache_bytes_per_token(model: Model) -> int:
    """The size of one token's keys and values, if every layer with attention kept them."""
    total = 0
    for layer in model.config.get_text_config().per_layer_config:
        if not hasattr(layer, "num_attention_heads"):
            continue
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        total += (
            2 * heads * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)
        )
    return total * model.dtype.itemsize


def cache_room(model: Model) -> int:
    """How many tokens a cache may hold now."""
    room = HOST_CACHE_BYTES
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        room = int(CACHE_SHARE * torch.cuda.mem_get_info(model.device)[0])
    return room // max(1, cache_bytes_per_token(model))
