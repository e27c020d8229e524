"""Forward passes over the sampled tokens of rollouts: with a gradient for the loss, or without one."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reflectgym.inference import ranks
from reflectgym.inference.adapters import REFERENCE, Model, add_references, has_adapters, switch_adapter
from reflectgym.inference.scoring import score_in_detail, score_tokens
from reflectgym.inference.tokens import DEFAULT_ADAPTER, STAND_IN, Segment, TokenSequence, chains, merged
from reflectgym.policies import Rollout
from reflectgym.policies.local import LocalPolicy

Scores = tuple[Tensor, ...]
"""The log-probabilities of some tokens, and in detail also their entropies and hidden states."""


def trained_chains(rollout: Rollout) -> list[list[Segment]]:
    """A rollout's turns, in the order of its row. A team may run out of tokens within a step."""
    return chains(one for one in rollout.segments if one.step < len(rollout.episode.steps))


def padded(rows: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Stack lists or tensors of any lengths, with zeros after each."""
    if not isinstance(rows[0], Tensor):  # one conversion is far quicker than one for each row
        width = max(map(len, rows))
        return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=dtype, device=device)
    return pad_sequence([torch.as_tensor(row, dtype=dtype, device=device) for row in rows], batch_first=True)


@dataclass
class PolicyPasses:
    """Scores tokens with the policy in training. Every rank must make each call."""

    policy: LocalPolicy
    temperature: float
    micro_batch: int
    frozen: Model | None = None  # the reference, where there is no adapter to copy

    def keep_reference(self) -> None:
        """Remember the policy as it is now."""
        if has_adapters(self.policy.model):
            add_references(self.policy.model)
        else:
            self.frozen = copy.deepcopy(self.policy.model).requires_grad_(False).eval()

    def score(
        self,
        model: Model,
        rollouts: Sequence[Rollout],
        detailed: bool = False,
        stand_ins: int = 0,
        prefix: str = "",
    ) -> tuple[list[Scores], Tensor | float]:
        """Score rollouts in one pass for each adapter. Also return a zero that depends on any stand-ins."""
        by_rollout = [
            [(chain[0].adapter, merged(chain)) for chain in trained_chains(one)] for one in rollouts
        ]
        parts = [part for own in by_rollout for part in own] + [(DEFAULT_ADAPTER, STAND_IN)] * stand_ins
        fresh = {
            adapter: self._score(
                model, prefix + adapter, [one for name, one in parts if name == adapter], detailed
            )
            for adapter in dict(parts)
        }
        pieces = ([next(fresh[name]) for name, _ in own] for own in by_rollout)
        scores = [
            own[0] if len(own) == 1 else tuple(map(torch.cat, zip(*own, strict=True))) for own in pieces
        ]
        return scores, 0 * sum(left[0].sum() for rest in fresh.values() for left in rest)

    def reference_logprobs(self, rollouts: Sequence[Rollout]) -> Tensor:
        """Score rollouts with the policy that `keep_reference` saw."""
        model, prefix = (self.policy.model, REFERENCE) if self.frozen is None else (self.frozen, "")
        return self._logprobs(model, rollouts, prefix)

    def logprobs(self, rollouts: Sequence[Rollout], policy: LocalPolicy) -> Tensor:
        """Score rollouts with another policy."""
        return self._logprobs(policy.model, rollouts)

    def details(self, rollouts: Sequence[Rollout], read: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Apply `read` to the entropies and the hidden states of each rollout's tokens."""

        def of(part: Sequence[Rollout]) -> list[Tensor]:
            return [read(*scores[1:]) for scores in self.score(self.policy.model, part, detailed=True)[0]]

        return padded(self._shared(rollouts, of), self.policy.model.device)

    def continuation(self, context: list[int], lead: str, text: str) -> TokenSequence:
        """A context and the start of an action, in which the tokens that hold `text` are scored."""
        before, ids = (self.policy.chat.reply(written)[:-1] for written in (lead, lead + text))
        shared = next((i for i, (a, b) in enumerate(zip(before, ids, strict=False)) if a != b), len(before))
        return TokenSequence(context + ids, list(range(len(context) + shared, len(context) + len(ids))))

    def mean_logprobs(self, sequences: Sequence[TokenSequence]) -> list[float]:
        """The mean log-probability of each sequence's trained tokens, at a temperature of 1."""
        # Equal sequences must get equal scores, or standardising would blow their rounding up.
        distinct = {(*one.ids, one.trained[0]): one for one in sequences}

        def of(part: Sequence[TokenSequence]) -> list[Tensor]:
            switch_adapter(self.policy.model, DEFAULT_ADAPTER)
            logprobs = score_tokens(self.policy.model, part).split([len(one.trained) for one in part])
            return [own.mean() for own in logprobs]

        means = dict(zip(distinct, self._shared(list(distinct.values()), of), strict=True))
        return [means[(*one.ids, one.trained[0])].item() for one in sequences]

    def _logprobs(self, model: Model, rollouts: Sequence[Rollout], prefix: str = "") -> Tensor:
        def of(part: Sequence[Rollout]) -> list[Tensor]:
            return [scores[0] for scores in self.score(model, part, prefix=prefix)[0]]

        return padded(self._shared(rollouts, of), self.policy.model.device)

    @torch.no_grad()
    def _shared(self, items: Sequence[Any], of: Callable[[Sequence[Any]], list[Tensor]]) -> list[Tensor]:
        """Each rank computes its share of the items, a micro-batch at a time, and gets all the results."""
        own = [items[index] for index in ranks.share(len(items))]
        with ranks.whole_weights(self.policy.model):
            starts = range(0, len(own), self.micro_batch)
            results = [one.cpu() for start in starts for one in of(own[start : start + self.micro_batch])]
        return ranks.gathered(results)

    def _score(
        self, model: Model, adapter: str, sequences: Sequence[TokenSequence], detailed: bool
    ) -> Iterator[Scores]:
        switch_adapter(model, adapter)
        scores = (
            score_in_detail(model, sequences, self.temperature)
            if detailed
            else (score_tokens(model, sequences, self.temperature),)
        )
        if scores[0].requires_grad:
            # Checkpointing computes again in the backward pass, which takes one adapter's graph at a time.
            scores[0].register_hook(lambda _: switch_adapter(model, adapter))
        lengths = [len(sequence.trained) for sequence in sequences]
        return zip(*(values.split(lengths) for values in scores), strict=True)
