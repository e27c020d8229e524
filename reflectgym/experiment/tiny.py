"""`model=tiny`: a randomly initialised transformer, built on the spot, that learns ToolWorld in minutes."""

from collections.abc import Iterator
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.functional import normalize
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from reflectgym.envs import ToolEnv
from reflectgym.envs.toolworld import HEADS, TAILS, WORDS, ToolWorld
from reflectgym.envs.toolworld_synonyms import SYNONYMS
from reflectgym.trainers.sft.demonstrations import demonstrations

USER, ASSISTANT, END = "<|user|>", "<|assistant|>", "<|end|>"
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
WIDTH = 64
MAX_VOCABULARY = 2048
SAMPLE_EPISODES = 400
SAMPLE_CHARS = 300_000


def build_tiny(env: ToolEnv) -> tuple[Any, Any]:
    """Build the model and its tokenizer. Every seed gets the same weights, as with a pretrained model."""
    tokenizer = _tokenizer(env)
    # In a large pool, the smaller shape mixes up the words of a question's two tools.
    layers, heads = (3, 4) if isinstance(env, ToolWorld) and env.settings.retrieves else (2, 2)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=32768,
        initializer_range=0.05,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        _draw_weights(model)
    return model, tokenizer


def _draw_weights(model: Any) -> None:
    """Random weights, correlated so that attending to a token raises that token's logit.

    With independent weights, learning to copy a name takes thousands of steps instead of a few hundred.
    """
    embeddings, to_output = model.get_input_embeddings().weight, _rotation()
    embeddings.copy_(normalize(torch.randn_like(embeddings), dim=-1) * WIDTH**0.5)
    # LoRA leaves the head as it is, so it must be large enough for confident logits.
    model.get_output_embeddings().weight.copy_(0.5 * embeddings @ to_output.T)
    for layer in model.model.layers:
        attention, to_values = layer.self_attn, _rotation()
        attention.q_proj.weight.normal_(std=0.1)
        attention.k_proj.weight.normal_(std=0.1)
        attention.v_proj.weight.copy_(to_values)
        attention.o_proj.weight.copy_(to_output @ to_values.T)


def _rotation() -> torch.Tensor:
    return torch.nn.init.orthogonal_(torch.empty(WIDTH, WIDTH))


def _tokenizer(env: ToolEnv) -> Any:
    """Byte-level BPE: ToolWorld's words and syllables stand alone, and stock phrases are one token."""
    heads = "|".join(HEADS)
    words = [*WORDS, *SYNONYMS.values()] if isinstance(env, ToolWorld) and env.settings.paraphrase else WORDS
    word = rf"(?<![A-Za-z])(?:{'|'.join(words)})(?![a-z])"
    name = rf"(?:{heads})(?=(?:{'|'.join(TAILS)})\b)|(?<={heads})(?:{'|'.join(TAILS)})\b"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(
                Regex(rf"{word}|{name}|\d|\n(?!-)|<reflect verdict=.\w+|next=.\w+"), "isolated"
            ),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=MAX_VOCABULARY,
        min_frequency=3,
        special_tokens=[USER, ASSISTANT, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    every_piece = [*words, *(head + TAILS[0] for head in HEADS), *(HEADS[0] + tail for tail in TAILS)]
    backend.train_from_iterator([*every_piece * 3, *_sample_text(env)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )


def _sample_text(env: ToolEnv) -> Iterator[str]:
    size = 0
    for shown in demonstrations(env, SAMPLE_EPISODES, seed=0, mistakes=0.5, noise=0.1):
        steps = shown.episode.steps
        for text in (shown.episode.prompt, *(s.action.text for s in steps), *(s.observation for s in steps)):
            size += len(text)
            yield text
        if size > SAMPLE_CHARS:
            return
