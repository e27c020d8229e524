"""The built-in environments, by name. Nothing here imports them, so listing them is instant."""

import gymnasium as gym

IDS = ("ToolWorld", "HotpotQA", "MuSiQue", "ScienceQA", "GSM8K", "BFCL", "WorkBench", "Custom", "Mixture")
ENVIRONMENTS = {id_.lower(): f"reflectgym.envs.{id_.lower()}:{id_}" for id_ in IDS}


def register_environments() -> None:
    """Register each built-in environment with Gymnasium."""
    for id_ in IDS:
        gym.register(f"reflectgym/{id_}-v0", entry_point=ENVIRONMENTS[id_.lower()])
