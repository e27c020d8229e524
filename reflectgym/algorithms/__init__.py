"""RL algorithms. Each is a dataclass: its fields are `algo.KEY=` settings, and its methods are hooks."""

from reflectgym.algorithms.advantages import discounted, standardise
from reflectgym.algorithms.base import GRPO
from reflectgym.algorithms.batch import Batch, LossBatch, Setup
from reflectgym.algorithms.builtin import (
    CISPO,
    DAPO,
    GDPO,
    GSPO,
    RFT,
    RLOO,
    SFT,
    DrGRPO,
    GiGPO,
    ReinforcePP,
    TurnGRPO,
)
from reflectgym.algorithms.distill import Distill
from reflectgym.algorithms.history import History, Outcome
from reflectgym.algorithms.igpo import IGPO
from reflectgym.algorithms.ppo import PPO
from reflectgym.algorithms.registry import ALGORITHMS, RL_ALGORITHMS
from reflectgym.algorithms.sampler import Sampler
from reflectgym.algorithms.tree_grpo import TreeGRPO
from reflectgym.policies.rollout import Rollout

__all__ = [
    "ALGORITHMS",
    "CISPO",
    "DAPO",
    "GDPO",
    "GRPO",
    "GSPO",
    "IGPO",
    "PPO",
    "RFT",
    "RLOO",
    "RL_ALGORITHMS",
    "SFT",
    "Batch",
    "Distill",
    "DrGRPO",
    "GiGPO",
    "History",
    "LossBatch",
    "Outcome",
    "ReinforcePP",
    "Rollout",
    "Sampler",
    "Setup",
    "TreeGRPO",
    "TurnGRPO",
    "discounted",
    "standardise",
]
