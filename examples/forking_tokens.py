"""An advantage for each token, from its entropy.

python train.py algo=examples/forking_tokens.py:ForkingTokens algo.share=0.2
"""

from dataclasses import dataclass

from reflectgym.algorithms import GRPO


@dataclass
class ForkingTokens(GRPO):
    """Only the tokens at which the policy was least sure get their episode's advantage."""

    name: str = "forking_tokens"
    share: float = 0.2  # of the step's tokens

    def advantages(self, batch):
        entropies = batch.entropies  # [episodes, tokens], as is what super() returns
        threshold = entropies[batch.mask > 0].quantile(1 - self.share)
        self.log("threshold", threshold)
        return super().advantages(batch) * (entropies >= threshold)
