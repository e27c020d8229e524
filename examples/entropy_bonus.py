"""A changed loss, with a setting of its own.

python train.py algo=examples/entropy_bonus.py:EntropyBonus algo.bonus=0.003
"""

from dataclasses import dataclass

from reflectgym.algorithms import GRPO


@dataclass
class EntropyBonus(GRPO):
    """GRPO, with a bonus for keeping the policy's choices open that fades as training goes on."""

    name: str = "entropy_bonus"
    bonus: float = 0.01
    half_life: float = 10.0  # in steps

    def loss(self, batch):
        entropy = batch.mean(batch.entropies)
        weight = self.bonus * 0.5 ** ((batch.step - 1) / self.half_life)
        self.log("entropy", entropy)
        self.log("bonus", weight)
        return super().loss(batch) - weight * entropy
