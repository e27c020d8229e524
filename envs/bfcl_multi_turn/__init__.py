"""BFCL's multi-turn categories, played on the backends of the official wheel."""

from reflectgym.envs.bfcl_multi_turn.env import BFCLMultiTurn

__all__ = ["BFCLMultiTurn"]
