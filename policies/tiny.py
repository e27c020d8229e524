"""`model=tiny`: a randomly initialised transformer, built on the spot, that learns ToolWorld in minutes."""

from collections.abc import Iterator
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from reflectgym.envs import ToolEnv
from reflectgym.envs.world import HEADS, TAILS, WORDS
from reflectgym.policies.demonstrations import demonstrations

USER, ASSISTANT, END = "<|user|>", "<|assistant|>", "<|end|>"
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MAX_VOCABULARY = 2048
SAMPLE_EPISODES = 400
SAMPLE_CHARS = 300_000


def build_tiny(env: ToolEnv) -> tuple[Any, Any]:
    """(model, tokenizer). The weights are the same for every seed of a run, as a pretrained model's would be."""
    tokenizer = _tokenizer(env)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        # LoRA leaves the embeddings as they are, so they must be large enough for confident logits.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.15)
    return model, tokenizer


def _tokenizer(env: ToolEnv) -> Any:
    """Byte-level BPE in which ToolWorld's words and syllables stand alone, and stock phrases are one token."""
    heads = "|".join(HEADS)
    word = rf"(?<![A-Za-z])(?:{'|'.join(WORDS)})(?![a-z])"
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
    every_piece = [*WORDS, *(head + TAILS[0] for head in HEADS), *(HEADS[0] + tail for tail in TAILS)]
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
