"""Estimating the memory of a training from what a short pass keeps."""

from collections.abc import Iterable
from dataclasses import dataclass

import psutil
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from reflectgym.algorithms import GRPO
from reflectgym.experiment.config import Config
from reflectgym.experiment.doctor.findings import Finding
from reflectgym.inference.adapters import Model, has_adapters
from reflectgym.inference.cpu.patching import MAX_COPIED_PARAMETERS, training_kernels
from reflectgym.inference.footprint import CACHE_SHARE, cache_bytes_per_token
from reflectgym.inference.scoring import MAX_LOGITS, score_tokens
from reflectgym.inference.tokens import TokenSequence
from reflectgym.policies.local import LocalPolicy

PROBE_TOKENS = 48
LIBRARIES_BYTES = 10**9  # Python and torch, or a GPU's context and workspaces
BYTES_PER_LOGIT = 16  # the logits, and their copies on the way to the loss
SLACK = 1.15  # for what an allocator can't reuse


@dataclass(frozen=True)
class Estimate:
    """A training's bytes. Sampling and updating take turns, so only the larger counts."""

    lasting: float  # the weights, the optimiser and a colocated vLLM
    sampling: tuple[float, float]  # a fixed part, and a part for each token of an episode's length
    updating: tuple[float, float]

    def at(self, length: int) -> float:
        """The peak, if episodes have so many tokens and share none."""
        return self.lasting + SLACK * max(
            fixed + each * length for fixed, each in (self.sampling, self.updating)
        )

    def longest_within(self, room: float) -> int:
        """The longest episodes that fit."""
        left = (room - self.lasting) / SLACK
        return max(
            0, int(min((left - fixed) / each for fixed, each in (self.sampling, self.updating) if each))
        )


def estimate(policy: LocalPolicy, config: Config, most_steps: int, total: int) -> Estimate:
    """Estimate a training of this policy, whose weights are ready to train, on a device of `total` bytes."""
    model, engine = policy.model, policy.engine.name
    text, on_cpu = model.config.get_text_config(), model.device.type == "cpu"
    weights, trained = _bytes(model.parameters()), _bytes(p for p in model.parameters() if p.requires_grad)
    has_reference = isinstance(config.algo, GRPO) and config.algo.uses_reference
    # Each trained weight has a gradient, and AdamW's two moments.
    lasting: float = LIBRARIES_BYTES + weights + trained * (3 + has_reference)
    cache = cache_bytes_per_token(model)
    if engine == "vllm":
        lasting += 0 if policy.vllm.url else policy.vllm.memory * total
        sampling = (0.0, 0.0)
    elif on_cpu and engine == "builtin":
        copied = weights * (model.num_parameters() <= MAX_COPIED_PARAMETERS)
        sampling = (copied, cache * policy.settings.batch_size)
    else:  # the cache takes a share of what is free, which must hold one episode
        merged = _bytes(one.get_base_layer().weight for one in model.modules() if _wraps_a_weight(one))
        sampling = (merged * (engine == "transformers"), cache / CACHE_SHARE)

    kept, layers = _kept_for_each_token(model), text.num_hidden_layers
    adapted = layers * (config.lora.depth if has_adapters(model) else 1)
    if config.train.gradient_checkpointing:
        kept = layers * text.hidden_size * model.dtype.itemsize + 2 * kept / adapted
    else:
        kept += kept / adapted
    episodes, kind = _largest_pass(config), "cpu" if on_cpu else "accelerator"
    sampled = episodes * min(policy.max_tokens, policy.settings.max_action_tokens * most_steps)
    logits = BYTES_PER_LOGIT * min(MAX_LOGITS[kind], sampled * text.vocab_size)
    return Estimate(lasting, sampling, (logits, kept * episodes))


def check_memory(policy: LocalPolicy, config: Config, needed: Estimate, prompt: int, total: int) -> Finding:
    """Say whether the longest episodes fit. `prompt` is the length of a first prompt."""
    room = total - _taken_by_others(policy.model.device, total)
    longest = needed.longest_within(room)
    text = (
        f"about {needed.at(2 * prompt) / 1e9:.1f} GB for episodes of {2 * prompt:,} tokens, and "
        f"{needed.at(policy.max_tokens) / 1e9:.1f} GB at the limit of {policy.max_tokens:,}. "
        f"{room / 1e9:.1f} GB is free"
    )
    if longest >= policy.max_tokens:
        return Finding("Memory", text)
    remedies = {
        "train.gradient_checkpointing=true": not config.train.gradient_checkpointing,
        "a lower train.micro_batch, warmup.batch_size and correction.batch_size": _largest_pass(config) > 1,
        "lora.enabled=true": not config.lora.enabled,
        "a lower train.vllm_memory": policy.engine.name == "vllm" and not policy.vllm.url,
        f"policy.max_tokens={longest}": longest >= 2 * prompt,
        "a smaller model": True,
    }
    return Finding(
        "Memory",
        f"{text}, which holds episodes of {longest:,} tokens",
        "warning" if longest >= 2 * prompt else "problem",
        f"Try {', or '.join(filter(remedies.__getitem__, remedies))}.",
    )


def check_vllms_share(policy: LocalPolicy, total: int) -> Finding | None:
    """Say if a colocated vLLM's share is too small for its weights and one episode."""
    if policy.engine.name != "vllm" or policy.vllm.url:
        return None
    whole = _bytes(policy.model.parameters()) + cache_bytes_per_token(policy.model) * policy.max_tokens
    needed = LIBRARIES_BYTES + SLACK * whole / policy.vllm.tensor_parallel
    if needed <= policy.vllm.memory * total:
        return None
    text = (
        f"vLLM needs about {needed / 1e9:.1f} GB, and its share is {policy.vllm.memory * total / 1e9:.1f} GB"
    )
    return Finding("Memory", text, "problem", f"Set train.vllm_memory={needed / total + 0.005:.2f} or more.")


def _taken_by_others(device: torch.device, total: int) -> int:
    if device.type == "cuda":
        return total - torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device)
    return max(0, total - psutil.virtual_memory().available - psutil.Process().memory_info().rss)


def _largest_pass(config: Config) -> int:
    """The most episodes in one backward pass of any stage."""
    return max(
        config.train.pass_size(1) if config.train.steps else 1,
        config.warmup.batch_size * bool(config.warmup.episodes or config.warmup.data),
        config.correction.batch_size * bool(config.correction.episodes),
    )


def _kept_for_each_token(model: Model) -> float:
    """The bytes that a pass keeps for its backward pass, as the difference between two lengths."""

    def kept(length: int) -> int:
        saved: list[Tensor] = []
        with training_kernels(model), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):  # type: ignore[arg-type,return-value]
            score_tokens(model, [TokenSequence([0] * (length + 1), [length])])
        return sum(
            {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in saved}.values()
        )

    return (kept(2 * PROBE_TOKENS) - kept(PROBE_TOKENS)) / PROBE_TOKENS


def _wraps_a_weight(module: torch.nn.Module) -> bool:
    return isinstance(module, LoraLayer) and hasattr(module.get_base_layer(), "weight")


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
