"""The GEMM back ends for NVIDIA's tensor cores."""
