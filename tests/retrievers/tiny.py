"""A small random encoder, and tasks whose words match no tool's, so that only training can solve them."""

from itertools import product

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from reflectgym.evaluation.retrieval.data import Query, RetrievalData

TOOLS = {
    "weather": "forecast rain",
    "stocks": "share price",
    "mail": "send message",
    "maps": "route distance",
    "music": "play song",
    "recipes": "cook meal",
    "flights": "book plane",
    "news": "read headlines",
}
HINTS = dict(
    zip(TOOLS, ["umbrella", "invest", "boss", "lost", "dance", "hungry", "abroad", "election"], strict=True)
)
FILLERS = ["please", "now", "today", "soon", "quickly", "again", "kindly", "later"]
NEW_TOOLS = {"translate": "translate french", "timer": "set alarm"}


def save_tiny_encoder(folder, seed=0, layers=1):
    texts = [*TOOLS.values(), *HINTS.values(), *FILLERS, *NEW_TOOLS.values()]
    words = ["[PAD]", "[UNK]", "[CLS]", *sorted(set(" ".join(texts).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]").save_pretrained(
        folder
    )
    torch.manual_seed(seed)
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=32,
    )
    BertModel(config).save_pretrained(folder)
    return str(folder)


def hinted_data():
    queries = {"train": [], "test": []}
    for tool, (first, last) in product(TOOLS, product(FILLERS[:4], FILLERS[4:])):
        split = "test" if FILLERS.index(first) + 4 == FILLERS.index(last) else "train"
        text = f"{first} {HINTS[tool]} {last}"
        queries[split].append(Query(text, text, (tool,)))
    return RetrievalData(dict(TOOLS), queries)
