"""The implicit GEMM that the solvers are built on, and its back ends."""
