"""Kernels that each do the work of several of a network's layers."""
