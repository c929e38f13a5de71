"""The portable GEMM back end for GPUs, and the staging that NVIDIA's back ends share."""
