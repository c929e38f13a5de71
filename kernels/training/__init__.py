"""Kernels that only training needs: the statistics of norms, and the gradients of resampling."""
