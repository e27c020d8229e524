"""WorkBench: office tasks, and the tools that do them."""

from reflectgym.envs.workbench.env import WorkBench

__all__ = ["WorkBench"]
