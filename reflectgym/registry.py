"""The built-in environments, by name. Nothing here imports them, so listing them is instant."""

import gymnasium as gym

_MODULES = {
    "ToolWorld": "toolworld",
    "HotpotQA": "hotpotqa",
    "MuSiQue": "musique",
    "QA": "qa",
    "ScienceQA": "scienceqa",
    "GSM8K": "gsm8k",
    "BFCL": "bfcl",
    "BFCLMultiTurn": "bfcl_multi_turn",
    "WorkBench": "workbench",
    "Custom": "custom",
    "Mixture": "mixture",
}
IDS = tuple(_MODULES)
ENVIRONMENTS = {name: f"reflectgym.envs.{name}:{id_}" for id_, name in _MODULES.items()}


def register_environments() -> None:
    """Register each built-in environment with Gymnasium."""
    for id_, name in _MODULES.items():
        gym.register(f"reflectgym/{id_}-v0", entry_point=ENVIRONMENTS[name])
