"""PPO, with a value head and generalised advantage estimation (GAE) over tokens or turns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from reflectgym.algorithms.advantages import discounted
from reflectgym.algorithms.base import ESTIMATOR_SETTINGS, GRPO, Loss
from reflectgym.algorithms.batch import Batch, LossBatch, Setup
from reflectgym.settings import NonNegative, Share

if TYPE_CHECKING:
    from torch import Tensor

CRITIC_WIDTH = 128
TUNED_AT_WIDTH = 64


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lambda_: float) -> list[float]:
    """Estimate the advantage of each decision of one episode. The value after its end is 0."""
    following = [*values[1:], 0.0]
    errors = [r + gamma * after - value for r, value, after in zip(rewards, values, following, strict=True)]
    return discounted(errors, gamma * lambda_)


@dataclass
class PPO(GRPO):
    """A value head on the policy's last hidden state is the baseline, in the place of the group."""

    name: str = "ppo"
    gamma: Share = 1.0
    loss_: Loss = "token_mean"
    level: Literal["token", "turn"] = "token"
    """What counts as one decision in GAE. Results pass no discount, and get no value loss."""
    lambda_: Share = 1.0
    """GAE's λ. At 1, an advantage is the return to come, less the value."""
    critic_learning_rate: Annotated[float, Field(ge=0, le=1)] = 1e-2
    """The learning rate of the value head."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss in the gradient of the policy's own weights. 0 trains the head alone."""

    def setup(self, run: Setup) -> None:
        from torch import nn

        output = nn.Linear(CRITIC_WIDTH, 1)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        hidden = nn.Sequential(
            nn.LayerNorm(run.hidden_size), nn.Linear(run.hidden_size, CRITIC_WIDTH), nn.Tanh()
        )
        # Adam moves a unit in proportion to its number of inputs, so a wider policy needs a lower rate here.
        rate = self.critic_learning_rate * min(1, TUNED_AT_WIDTH / run.hidden_size)
        self.critic = nn.Sequential(
            run.trainable(hidden, rate), run.trainable(output, self.critic_learning_rate)
        )

    def rewards(self, batch: Batch) -> Tensor:
        """The reward of each token. Override this to add a penalty."""
        return batch.rewards

    def advantages(self, batch: Batch) -> Tensor:
        rewards, values = self.rewards(batch).cpu(), batch.apply_head(self.critic)[..., 0].cpu()
        # A decision is a token or a turn. Its value is read before its first token.
        real, turns = batch.mask.cpu().bool(), batch.turns.cpu()
        starts = real if self.level == "token" else real & (turns != turns.roll(1, 1))
        starts[:, 0] = True
        decisions = starts.cumsum(1) - 1
        summed = rewards.new_zeros(rewards.shape).scatter_add(1, decisions, rewards)
        advantages = rewards.new_zeros(rewards.shape)
        for row, first in enumerate(starts):
            own = values[row, first].tolist()
            estimates = gae(summed[row, : len(own)].tolist(), own, self.gamma, self.lambda_)
            advantages[row] = advantages.new_tensor(estimates)[decisions[row]]
        targets = advantages + values
        weights = starts * (real.sum() / starts.sum())  # they turn a mean over tokens into one over decisions
        batch.extras.update(value_targets=batch.per_token(targets), value_weights=batch.per_token(weights))
        self.log("value", values[starts].mean())
        if (spread := targets[starts].var(correction=0)) > 0:
            self.log("explained_variance", 1 - advantages[starts].var(correction=0) / spread)
        return batch.whiten(batch.per_token(advantages))

    def loss(self, batch: LossBatch) -> Tensor:
        # The value is unchanged, and the gradient that reaches the policy is scaled.
        states = batch.hidden_states.detach().lerp(batch.hidden_states, self.value_weight)
        errors = self.critic(states)[..., 0] - batch.extras["value_targets"]
        value_loss = batch.mean(0.5 * errors.square() * batch.extras["value_weights"])
        self.log("value_loss", value_loss)
        return super().loss(batch) + value_loss

    def unread_settings(self) -> set[str]:
        return super().unread_settings() - {"gamma"} | ESTIMATOR_SETTINGS
