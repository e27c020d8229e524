"""Kernels that make a model faster on a CPU.

`linear`, `blocks` and `attention` hold the arithmetic, and `patching` puts the first two into a model.
"""
