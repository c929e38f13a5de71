"""Kernels that compute each cell from the same cell of their operands."""
