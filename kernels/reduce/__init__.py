"""Kernels that fold many cells into one: sums and pools."""
