"""The engines that sample tokens. `choice` builds the one that `policy.engine` names."""

from reflectgym.inference.engines.base import Engine, Program

__all__ = ["Engine", "Program"]
