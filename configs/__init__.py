"""Hydra groups: `algo`, `profile` (the machine), and `budget` (a profile's sizes for one environment)."""
