"""The GEMM back end for CPUs."""
