"""Which engine samples from a model."""

from collections.abc import Collection

from reflectgym.errors import InputError
from reflectgym.inference.adapters import Model, adapter_names
from reflectgym.inference.engines import continuous, pageable, varlen
from reflectgym.inference.engines.base import Engine
from reflectgym.inference.engines.builtin import BuiltinEngine
from reflectgym.inference.engines.vllm import VllmEngine
from reflectgym.inference.merging import changes_tied_weights, is_mergeable
from reflectgym.inference.settings import InferenceSettings, VllmSettings


def why_builtin(model: Model, engine: str) -> str | None:
    """Why this value of `policy.engine` leaves only the built-in engine for the model, if it does."""
    if len(adapter_names(model)) > 1:
        return "it has an adapter for each role, and the other engines take one merged model"
    if engine == "auto" and not varlen.has_flash_kernel(model):
        return "flash attention needs bfloat16, and a GPU from Ampere on"
    if not is_mergeable(model):
        return "its adapter is more than a plain LoRA, and the other engines take one merged model"
    if engine != "vllm":
        return pageable.obstacle(model)
    if changes_tied_weights(model):
        return "its LoRA is on a tied weight, which vLLM would change in both places"
    return None


def build_engine(
    model: Model,
    settings: InferenceSettings,
    stop_tokens: Collection[int],
    max_tokens: int,
    vllm: VllmSettings,
) -> Engine:
    """Build the engine that `settings.engine` names.

    Raises:
        InputError: That engine can't serve the model.
    """
    name = settings.engine
    reason = None if name == "builtin" else why_builtin(model, name)
    if reason and name != "auto":
        raise InputError(f"policy.engine={name} can't serve this model: {reason}. Set policy.engine=builtin.")
    if reason or name == "builtin":
        return BuiltinEngine(model, settings, stop_tokens, max_tokens)
    if name == "vllm":
        return VllmEngine(model, settings, stop_tokens, max_tokens, vllm)
    return continuous.TransformersEngine(model, settings, stop_tokens, max_tokens)
