"""Small random models and tokenizers, built on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from reflectgym.experiment.tiny import TEMPLATE
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.models import add_lora
from reflectgym.inference.settings import LoraSettings
from reflectgym.policies.local import as_policy
from reflectgym.policies.settings import PolicySettings

CONTROLS = ["<|user|>", "<|assistant|>", "<|end|>"]
ARCHITECTURES = {
    "llama": ("LlamaConfig", {}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 8}),
    "granite": ("GraniteConfig", {"logits_scaling": 2.0, "attention_multiplier": 0.2}),
    "gemma": ("GemmaConfig", {"head_dim": 8}),
    "sliding": ("Gemma3TextConfig", {"head_dim": 8, "sliding_window": 6}),
}
_PER_LAYER = {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8}
OTHERS = {
    "experts": (
        "Qwen3MoeConfig",
        {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "neox": ("GPTNeoXConfig", {}),
    "gemma4": (
        "Gemma4TextConfig",
        {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"], **_PER_LAYER},
    ),
    "shared": (
        "Gemma3nTextConfig",
        {
            "head_dim": 8,
            "layer_types": ["full_attention"] * 2,
            "num_kv_shared_layers": 1,
            "activation_sparsity_pattern": [0.95, 0.0],
            **_PER_LAYER,
        },
    ),
    "longrope": (
        "Phi3Config",
        {
            "pad_token_id": 0,
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1.0] * 4,
                "long_factor": [1.0, 2.5, 8.0, 30.0],
            },
        },
    ),
    "jamba": ("JambaConfig", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    "nemotron": ("NemotronConfig", {}),
    "masked window": (
        "Qwen2MoeConfig",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 16,
            "use_sliding_window": True,
            "sliding_window": 6,
        },
    ),
    "wide": ("LlamaConfig", {"head_dim": 64}),  # vLLM's kernels take no narrower heads
}


def byte_tokenizer(template=TEMPLATE, controls=CONTROLS, eos="<|end|>", plain_tokens=()):
    """Every byte is a token, and so is "ab": text that holds it can be split in two ways."""
    vocabulary = {
        piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])
    }
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(controls))
    backend.add_tokens(list(plain_tokens))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, pad_token=eos, bos_token=controls[0], chat_template=template
    )


def random_policy(architecture="llama", dropout=0.0, **settings):
    """Its LoRA is not zero, and it ends a turn every few tokens, so its episodes are of uneven length."""
    tokenizer = byte_tokenizer()
    name, extra = (ARCHITECTURES | OTHERS)[architecture]
    config = getattr(transformers, name)(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.15,
        attention_dropout=dropout,
        tie_word_embeddings=False,
        **extra,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    model.lm_head.bias.data[tokenizer.eos_token_id] = 4
    policy = as_policy(
        model, ChatFormat(tokenizer), PolicySettings(**{"max_action_tokens": 8, "device": "cpu", **settings})
    )
    policy.model = with_random_lora(policy.model)
    return policy


def with_random_lora(model, **settings):
    model = add_lora(model, LoraSettings(rank=2, alpha=2, **settings), seed=0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def plain_logprobs(model, sequence, temperature=1.0):
    """The reference: one ordinary forward pass over one whole sequence."""
    ids, positions = torch.tensor(sequence.ids), torch.tensor(sequence.trained)
    logprobs = (model(input_ids=ids[None]).logits[0] / temperature).log_softmax(-1)
    return logprobs[positions - 1, ids[positions]]


def assert_sampled_from(policy, rollouts, temperature):
    for rollout in rollouts:
        recorded = torch.tensor([value for segment in rollout.segments for value in segment.logprobs])
        expected = plain_logprobs(policy.model, rollout.sequence(), temperature)
        assert torch.allclose(recorded, expected, rtol=0, atol=1e-4)


def gradient(model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    flat = torch.cat([parameter.grad.flatten() for parameter in parameters])
    model.zero_grad()
    return flat


def assert_same_gradient(first, second):
    assert first.norm() > 0
    assert (first - second).norm() < 1e-4 * first.norm()


def save_random_model(folder, architecture="llama"):
    """A chat model of bytes, as a folder for `model=`."""
    policy = random_policy(architecture)
    model = policy.model.unload()
    model.lm_head.bias = None
    model.save_pretrained(folder)
    policy.chat.tokenizer.save_pretrained(folder)
    return folder


def save_vision_model(folder, family):
    """A chat model of bytes with a vision tower, saved as Qwen3.5 or Gemma 3 is."""
    tokenizer = byte_tokenizer()
    text = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.15}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "gemma3":
        text |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    else:
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
