"""What an algorithm's `setup`, `advantages` and `loss` are given. Importing this needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from reflectgym.episode import Episode, Task
from reflectgym.errors import InputError
from reflectgym.inference.tokens import TokenSequence
from reflectgym.policies.rollout import Rollout

if TYPE_CHECKING:
    from torch import Tensor, nn

    from reflectgym.policies.local import LocalPolicy

Part = TypeVar("Part", bound="nn.Module")


class Setup(Protocol):
    """What `setup` is given."""

    tasks: Sequence[Task]
    """The train tasks."""
    group_size: int
    """`train.group_size`."""
    hidden_size: int
    """The width of the policy's last hidden state."""

    def trainable(self, module: Part, learning_rate: float) -> Part:
        """Have AdamW train a module, such as a critic, from the gradient that `loss` gives it.

        Args:
            module: A torch module.
            learning_rate: Its own learning rate.

        Returns:
            The module, on the policy's device. Keep it as an attribute.
        """
        ...

    def load_policy(self, name: str) -> LocalPolicy:
        """Load a frozen policy that has the same tokenizer, for `batch.logprobs_under`.

        Args:
            name: A run's folder, a model's folder, or a model on the hub.

        Returns:
            The policy. It is not saved with the algorithm's state.
        """
        ...


class Passes(Protocol):
    """The forward passes that a batch can ask for. None has a gradient."""

    def logprobs(self, rollouts: Sequence[Rollout], policy: LocalPolicy) -> Tensor: ...

    def details(self, rollouts: Sequence[Rollout], read: Callable[[Tensor, Tensor], Tensor]) -> Tensor: ...

    def continuation(self, context: list[int], lead: str, text: str) -> TokenSequence: ...

    def mean_logprobs(self, sequences: Sequence[TokenSequence]) -> list[float]: ...


@dataclass
class Tokens:
    """Episodes with their sampled tokens. A tensor is [episodes, tokens], and is 0 past an episode's end.

    A row holds only what the policy wrote, step after step. Prompts and results have no place in it.
    """

    step: int
    """The step of RL, from 1."""
    rollouts: list[Rollout]
    """A rollout for each row."""
    tokens: Tensor
    """The tokens' ids."""
    mask: Tensor
    """1 for a token, and 0 for padding."""
    turns: Tensor
    """The index of the episode's step that wrote each token."""
    old_logprobs: Tensor
    """Each token's log-probability when it was sampled."""
    reference_logprobs: Tensor | None
    """The same under the policy at the start of RL. It is None without `uses_reference`."""
    extras: dict[str, Tensor]
    """Tensors with a row for each episode. What `advantages` puts here, `loss` gets its own rows of."""

    @property
    def episodes(self) -> list[Episode]:
        """An episode for each row."""
        return [rollout.episode for rollout in self.rollouts]

    @property
    def returns(self) -> Tensor:
        """Each episode's return, as [episodes]."""
        return self.old_logprobs.new_tensor([episode.total_reward for episode in self.episodes])

    def per_token(self, values: Any) -> Tensor:
        """Spread values over the tokens.

        Args:
            values: For each episode a number, a list with a number for each step, or a list with one for
                each token. Or a tensor of [episodes] or [episodes, tokens].

        Returns:
            A tensor of [episodes, tokens].

        Raises:
            ValueError: The values have none of these shapes.
        """
        mask, is_tensor = self.mask, hasattr(values, "new_tensor")
        if not hasattr(values, "__len__") or len(values) != len(mask):
            got = len(values) if hasattr(values, "__len__") else type(values).__name__
            raise ValueError(f"There must be an entry for each of the {len(mask)} episodes, not {got}")
        if is_tensor and values.shape not in (mask.shape, mask.shape[:1], (len(mask), 1)):
            raise ValueError(
                f"A tensor must be {list(mask.shape)} or [{len(mask)}], not {list(values.shape)}"
            )
        if is_tensor:
            return values.to(mask).reshape(len(mask), -1).expand_as(mask).masked_fill(mask == 0, 0)
        rows = []
        lengths = mask.sum(1).int().tolist()
        for row, episode, turns, length in zip(
            values, self.episodes, self.turns.tolist(), lengths, strict=True
        ):
            row = row.tolist() if hasattr(row, "tolist") else row
            if isinstance(row, Real):
                row = [row] * length
            elif len(row) == len(episode.steps):
                row = [row[turn] for turn in turns[:length]]
            elif len(row) not in (length, len(turns)):
                raise ValueError(
                    f"An episode of {len(episode.steps)} steps and {length} tokens got {len(row)} numbers"
                )
            rows.append([*map(float, row[:length]), *[0.0] * (len(turns) - length)])
        return mask.new_tensor(rows)


@dataclass
class Batch(Tokens):
    """What `advantages` is given: all the groups of one step, less the episodes that failed."""

    groups: list[list[Rollout]] = field(default_factory=list)
    """Each task's rollouts. Joined in order, they are the rows."""
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    """Each reward's weight, by its name."""
    passes: Passes = field(kw_only=True, repr=False)

    @cached_property
    def rewards(self) -> Tensor:
        """Each step's reward, on that step's last token."""
        by_step = [[sum(step.rewards.values()) for step in episode.steps] for episode in self.episodes]
        following = self.turns.masked_fill(self.mask == 0, -1).roll(-1, 1)
        following[:, -1] = -1
        return self.per_token(by_step) * (following != self.turns)

    @cached_property
    def entropies(self) -> Tensor:
        """The entropy of the policy's whole distribution at each token. It costs a forward pass."""
        return self.passes.details(self.rollouts, lambda entropies, _: entropies)

    def apply_head(self, head: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a module to the policy's last hidden state before each token. It costs a forward pass.

        Args:
            head: Takes [tokens, hidden size], and returns a row for each token.

        Returns:
            Its outputs, as [episodes, tokens, …], with no gradient.
        """
        return self.passes.details(self.rollouts, lambda _, hidden_states: head(hidden_states))

    def logprobs_under(self, policy: LocalPolicy) -> Tensor:
        """Score the sampled tokens with another policy, at the temperature of training.

        Args:
            policy: What `setup` loaded with `load_policy`.

        Returns:
            The log-probabilities, as [episodes, tokens].
        """
        return self.passes.logprobs(self.rollouts, policy)

    def logprobs_before_steps(self, texts: Sequence[str], lead: str = "") -> list[list[float]]:
        """Ask how likely the policy was to write a text, in the place of each step that it took.

        Args:
            texts: A text for each episode.
            lead: What the action starts with. It is read, and not scored.

        Returns:
            For each episode and each of its steps, the mean log-probability of the text's tokens.
        """
        asked = [
            [self.passes.continuation(turn.context, lead, text) for turn in rollout.segments]
            for rollout, text in zip(self.rollouts, texts, strict=True)
        ]
        scores = iter(self.passes.mean_logprobs([sequence for steps in asked for sequence in steps]))
        return [[next(scores) for _ in steps] for steps in asked]

    def whiten(self, values: Tensor) -> Tensor:
        """Standardise over all the batch's tokens.

        Args:
            values: A tensor of [episodes, tokens].

        Returns:
            The values less their mean, over their standard deviation. Equal values give exactly 0.
        """
        real = values[self.mask.bool()].double()
        centred = (values.double() - real.mean()) * self.mask * (real.max() > real.min())
        return (centred * real.var(correction=0).clamp(min=1e-8).rsqrt()).to(values.dtype)


@dataclass
class LossBatch(Tokens):
    """What `loss` is given: the episodes of one backward pass. They may be any part of a group."""

    advantages: Tensor
    """What `advantages` returned for them."""
    logprobs: Tensor
    """Each token's log-probability now, with a gradient."""
    entropies: Tensor
    """The entropy of the policy's whole distribution at each token, with a gradient."""
    hidden_states: Tensor
    """The last hidden state before each token, as [episodes, tokens, hidden size], with a gradient."""
    tokens_per_pass: float = field(repr=False)
    standard_loss: Callable[[Tensor], Tensor] = field(repr=False)
    group_rows: list[list[int]] | None = field(repr=False)

    @property
    def groups(self) -> list[list[int]]:
        """The rows of each group, for a loss that compares episodes. It raises if groups may be split."""
        if self.group_rows is None:
            raise InputError(
                "batch.groups needs whole groups in each backward pass. Make train.micro_batch a multiple of "
                "train.group_size that divides each process's episodes of an update."
            )
        return self.group_rows

    def mean(self, values: Tensor) -> Tensor:
        """Average over tokens, in such a way that the update doesn't depend on `train.micro_batch`.

        Args:
            values: A tensor of [episodes, tokens].

        Returns:
            Their sum over the real tokens, divided by the mean number of tokens in the step's passes.
        """
        if values.shape != self.mask.shape:
            raise ValueError(f"batch.mean takes {list(self.mask.shape)}, not {list(values.shape)}")
        return values.masked_fill(self.mask == 0, 0).sum() / self.tokens_per_pass

    def policy_loss(self, advantages: Any = None) -> Tensor:
        """TRL's loss, under the algorithm's `loss`, `ratio`, `epsilon` and `beta`.

        Args:
            advantages: Other advantages to use, in any shape that `per_token` takes.

        Returns:
            One number.
        """
        return self.standard_loss(self.advantages if advantages is None else self.per_token(advantages))
