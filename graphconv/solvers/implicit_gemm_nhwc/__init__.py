"""The implicit GEMM on rearranged copies of its tensors: the solver, and its variants."""
