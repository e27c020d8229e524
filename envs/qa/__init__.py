"""Open-domain questions, as Search-R1 and the papers that follow it use them."""

from reflectgym.envs.qa.env import QA
from reflectgym.envs.qa.reward import official_score

__all__ = ["QA", "official_score"]
