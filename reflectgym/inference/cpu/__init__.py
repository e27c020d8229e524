"""Faster forward passes for a CPU."""
