"""What chooses actions. The scripted policies import no torch; `reflectgym.policies.local` does."""

from reflectgym.policies.rollout import Policy, Rollout
from reflectgym.policies.scripted import OraclePolicy, RandomPolicy, ScriptedPolicy

__all__ = ["OraclePolicy", "Policy", "RandomPolicy", "Rollout", "ScriptedPolicy"]
