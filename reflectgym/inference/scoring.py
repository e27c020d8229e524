"""Log-probabilities of the trained tokens of many sequences, with each shared prefix computed once."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model
from reflectgym.inference.attention import attend_to_prefix, is_packed, run_packed
from reflectgym.inference.cpu.attention import attend_in_tree, stretches, suits_tree_attention
from reflectgym.inference.tokens import TokenSequence

# The most logits held at once, unless one sequence alone has more.
MAX_LOGITS = {"cpu": 1 << 27, "accelerator": 1 << 29}
ENTROPY_ROWS = 64  # entropies are computed so many at a time, to keep the scratch space small


def score_tokens(model: Model, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> Tensor:
    """Compute the log-probability of every trained token.

    Args:
        model: The model, which may be inside a distributed wrapper.
        sequences: The token ids, and the positions among them to score.
        temperature: What the logits are divided by.

    Returns:
        One flat tensor, in the order of the sequences. It has a gradient unless gradients are off.
    """
    return _scores(model, sequences, temperature, detailed=False)[0]


def score_in_detail(
    model: Model, sequences: Sequence[TokenSequence], temperature: float
) -> tuple[Tensor, ...]:
    """Like `score_tokens`, and also return the entropy and the last hidden state that predict each token."""
    return _scores(model, sequences, temperature, detailed=True)


def _scores(
    model: Model, sequences: Sequence[TokenSequence], temperature: float, detailed: bool
) -> tuple[Tensor, ...]:
    inner = getattr(model, "module", model)  # the pass itself goes through any distributed wrapper
    limit = MAX_LOGITS["cpu" if inner.device.type == "cpu" else "accelerator"]
    # Ranks must run the same number of passes, so there the micro-batch alone bounds the logits.
    most_rows = limit // inner.config.get_text_config().vocab_size
    parts = list(_split(sequences, most_rows)) if ranks.count() == 1 else [list(sequences)]

    def score(part: Sequence[TokenSequence]) -> tuple[Tensor, ...]:
        states: list[Tensor] = []
        head = inner.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0])):
            logits, rows = _packed_logits(model, part) if is_packed(inner) else _plain_logits(model, part)
        targets = [sequence.ids[position] for sequence in part for position in sequence.trained]
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        logprobs = logits.log_softmax(-1)
        if not detailed:
            return (logprobs[rows, targets],)
        # A checkpoint keeps no copy of the probabilities, which few losses need a gradient through.
        entropies = [checkpoint(_entropy, own, use_reentrant=False) for own in logprobs.split(ENTROPY_ROWS)]
        if not is_packed(inner):  # some models compute every position's logits
            kept = zip(states, ([i - 1 for i in one.trained] for one in part), strict=True)
            states = [own if len(own) == len(keep) else own[keep] for own, keep in kept]
        return logprobs[rows, targets], torch.cat(entropies)[rows], torch.cat(states)[rows].float()

    # Otherwise every part's logits would be held until the backward pass.
    saves_memory = len(parts) > 1 and torch.is_grad_enabled()
    scored = [checkpoint(score, part, use_reentrant=False) if saves_memory else score(part) for part in parts]
    return tuple(map(torch.cat, zip(*scored, strict=True)))


def _entropy(logprobs: Tensor) -> Tensor:
    # A token that a model rules out has a probability of 0, which must not meet an infinity.
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)


def _split(sequences: Sequence[TokenSequence], limit: int) -> Iterator[list[TokenSequence]]:
    part: list[TokenSequence] = []
    for sequence in sequences:
        if part and sum(len(s.trained) for s in [*part, sequence]) > limit:
            yield part
            part = []
        part.append(sequence)
    yield part


def _plain_logits(model: Model, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[int]]:
    device = next(model.parameters()).device
    logits = []
    for sequence in sequences:
        keep = torch.tensor(sequence.trained, device=device) - 1
        ids = torch.tensor([sequence.ids], device=device)
        output = model(input_ids=ids, logits_to_keep=keep, use_cache=False).logits[0]
        logits.append(output if len(output) == len(keep) else output[keep])
    return torch.cat(logits), list(range(sum(map(len, logits))))


def _packed_logits(model: Model, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[int]]:
    # A sequence's last token predicts nothing that is trained.
    tree = _PrefixTree([sequence.ids[: sequence.trained[-1]] for sequence in sequences])
    predictors = [
        path[i - 1] for sequence, path in zip(sequences, tree.paths, strict=True) for i in sequence.trained
    ]
    row_of = {index: row for row, index in enumerate(dict.fromkeys(predictors))}
    logits = run_packed(model, tree.ids, tree.positions, list(row_of), tree)
    return logits, [row_of[index] for index in predictors]


class _PrefixTree:
    """Sequences laid end to end, each without the prefix that it shares with an earlier one."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]  # where each sequence's tokens lie
        self._own_counts: list[int] = []
        self._path_lengths: list[int] = []
        visible: list[int] = []
        previous: list[int] = []
        path: list[int] = []
        # In sorted order, a sequence shares most with the one before it.
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            ids = sequences[index]
            shared = sum(takewhile(bool, map(eq, previous, ids)))
            path = path[:shared] + list(range(len(self.ids), len(self.ids) + len(ids) - shared))
            self.paths[index], previous = path, ids
            if shared < len(ids):
                self.ids += ids[shared:]
                self.positions += range(shared, len(ids))
                self._own_counts.append(len(ids) - shared)
                self._path_lengths.append(len(ids))
                visible += path
        self._visible = torch.tensor(visible)
        self._stretches = stretches(self.paths)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if suits_tree_attention(query, key, value):
            return attend_in_tree(query, key, value, scale, self._stretches)
        self._visible = self._visible.to(key.device)
        keys, values = (x.index_select(1, self._visible).split(self._path_lengths, 1) for x in (key, value))
        pieces = zip(query.split(self._own_counts, 1), keys, values, strict=True)
        return torch.cat([attend_to_prefix(*piece, scale) for piece in pieces], 1)
