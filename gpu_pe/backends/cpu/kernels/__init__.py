"""Numba kernels, imported on first use by the module of the same name one level up."""
