"""Kernels that check or time the work of others."""
