"""The implicit GEMM on Hopper, for operands whose lines are contiguous."""
