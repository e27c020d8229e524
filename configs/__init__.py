"""Hydra groups: `algo`, `profile` (speed and memory), `budget` (a model's limits) and `preset`."""
