"""Kernels that rearrange cells: copies, transposes, im2col and col2im."""
