"""Descriptions of devices, for tests that build graphs without running them."""

from dataclasses import replace

from graphconv.scheduler.plan.device_info import DeviceInfo

GIB = 2**30

H100 = DeviceInfo(
    name="NVIDIA H100 80GB HBM3",
    vendor="NVIDIA Corporation",
    driver="NVIDIA CUDA 580",
    is_gpu=True,
    compute_units=132,
    clock_mhz=1980,
    vector_width=1,
    max_work_group_size=1024,
    local_bytes=48 * 1024,
    global_bytes=80 * GIB,
    max_allocation_bytes=20 * GIB,
    alignment=512,
    has_float64=True,
    compute_capability=(9, 0),
    max_argument_bytes=4352,
)
A100 = replace(
    H100, name="NVIDIA A100", compute_units=108, clock_mhz=1410, compute_capability=(8, 0)
)
AMD_GPU = replace(
    H100,
    name="gfx906",
    vendor="Advanced Micro Devices, Inc.",
    driver="AMD Accelerated Parallel Processing",
    compute_units=60,
    max_work_group_size=256,
    local_bytes=64 * 1024,
    alignment=256,
    compute_capability=None,
    max_argument_bytes=1024,
)
AVX2_CPU = DeviceInfo(
    name="cpu-haswell",
    vendor="AuthenticAMD",
    driver="Portable Computing Language 7.1",
    is_gpu=False,
    compute_units=2,
    clock_mhz=2445,
    vector_width=8,
    max_work_group_size=4096,
    local_bytes=512 * 1024,
    global_bytes=20 * GIB,
    max_allocation_bytes=8 * GIB,
    alignment=256,
    has_float64=True,
)
AVX512_CPU = replace(AVX2_CPU, name="cpu-znver5", compute_units=16, vector_width=16)
