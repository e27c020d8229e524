"""Checking that a checkpoint is the whole of its model. Left alone, transformers draws the rest at random."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from reflectgym.errors import InputError
from reflectgym.weight_names import list_weights


def check_weights(name: str, model: Any, loading: Mapping[str, Any]) -> None:
    """`loading` is what `from_pretrained` reports. A part that text doesn't use may be left over."""
    kinds = {_in_any_layer(key) for key in model.state_dict()}
    # Layers that predict further tokens are stored after the others, and no plain pass uses them.
    has_spare_layers = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    left_over = () if has_spare_layers else loading["unexpected_keys"]
    faults = {
        "lacks": loading["missing_keys"],
        "has another shape for": [key for key, *_ in loading["mismatched_keys"]],
        "has no layer in its config.json for": [key for key in left_over if _in_any_layer(key) in kinds],
    }
    if found := [f"{fault} {list_weights(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(f"model={name} {', and '.join(found)}. Download it again, or save the whole model.")


def hub_revision(name: str) -> str | None:
    """The commit that a hub model was just loaded from. A folder has none."""
    if Path(name).is_dir():
        return None
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def _in_any_layer(key: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", key)
