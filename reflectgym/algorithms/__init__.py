"""RL algorithms. Each is a dataclass whose fields are its `algo.KEY=` settings."""

from reflectgym.algorithms.builtin import (
    ALGORITHMS,
    CISPO,
    DAPO,
    GDPO,
    GRPO,
    GSPO,
    RFT,
    RL_ALGORITHMS,
    RLOO,
    SFT,
    DrGRPO,
    GiGPO,
    ReinforcePP,
    TurnGRPO,
)

__all__ = [
    "ALGORITHMS",
    "CISPO",
    "DAPO",
    "GDPO",
    "GRPO",
    "GSPO",
    "RFT",
    "RLOO",
    "RL_ALGORITHMS",
    "SFT",
    "DrGRPO",
    "GiGPO",
    "ReinforcePP",
    "TurnGRPO",
]
