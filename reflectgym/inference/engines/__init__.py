"""The engines that sample tokens. `builtin` runs the model in this process, and `vllm` uses vLLM."""

from reflectgym.inference.engines.base import Engine, Program

__all__ = ["Engine", "Program"]
