"""Layers of settings: `profile` (speed and memory), `budget` (a model's limits), `algo` and `preset`."""
