"""The commands. Only here is Hydra known."""
