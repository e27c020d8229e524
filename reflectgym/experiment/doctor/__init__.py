"""Checking that a machine can run a training, before hours are spent on it."""
