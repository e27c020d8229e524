"""Kernels that make a model faster on a CPU.

`patching` puts `linear` and `layer` into a model. benchmarks/cpu_kernels.py measures what each gains.
"""
