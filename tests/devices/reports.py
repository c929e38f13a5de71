"""What drivers are assumed to report for devices that the tests cannot open."""

from types import SimpleNamespace

import pyopencl as cl

from graphconv.scheduler.device.description import describe

GPU, CPU = cl.device_type.GPU, cl.device_type.CPU
_INTEL = ("Intel(R) OpenCL Graphics", "Intel(R) Corporation")
_AMD = ("AMD Accelerated Parallel Processing", "Advanced Micro Devices, Inc.")
_NVIDIA = ("NVIDIA CUDA", "NVIDIA Corporation")
POCL = ("Portable Computing Language", "The pocl project")


def report(name, platform, units, mhz, group, local_kib, *, capability=None, **more):
    """With the specification's least for arguments, unless `more` says otherwise."""
    fields = {
        "name": name,
        "vendor": platform[1],
        "platform": SimpleNamespace(name=platform[0], vendor=platform[1]),
        "driver_version": "535.1",
        "opencl_c_version": "OpenCL C 1.2",
        "type": GPU,
        "extensions": "cl_nv_device_attribute_query" if capability else "",
        "max_compute_units": units,
        "max_clock_frequency": mhz,
        "native_vector_width_float": 1,
        "max_work_group_size": group,
        "max_work_item_sizes": [group] * 3,
        "local_mem_size": local_kib << 10,
        "global_mem_size": 8 << 30,
        "max_mem_alloc_size": 2 << 30,
        "mem_base_addr_align": 1024,
        "max_parameter_size": 4352 if capability else 1024,
        "host_unified_memory": False,
    }
    if capability:
        fields["compute_capability_major_nv"], fields["compute_capability_minor_nv"] = capability
    return SimpleNamespace(**fields | more)


_UNIFIED = {"host_unified_memory": True}
REPORTS = {
    "uhd630": report("Intel(R) UHD Graphics 630", _INTEL, 24, 1150, 256, 64, **_UNIFIED),
    "iris-xe": report("Intel(R) Iris(R) Xe Graphics", _INTEL, 96, 1300, 512, 64, **_UNIFIED),
    "a770": report("Intel(R) Arc(TM) A770 Graphics", _INTEL, 512, 2400, 1024, 64),
    "b580": report("Intel(R) Arc(TM) B580 Graphics", _INTEL, 160, 2850, 1024, 128),
    "gfx906": report("gfx906:sramecc+:xnack-", _AMD, 60, 1800, 256, 64),
    "gfx90a": report("gfx90a:sramecc+:xnack-", _AMD, 104, 1700, 256, 64),
    "gfx1030": report("gfx1030", _AMD, 40, 2250, 256, 64),
    "m1": report("Apple M1", ("Apple", "Apple"), 8, 1000, 256, 32, **_UNIFIED),
    "mali": report("Mali-G78 r1p1", ("ARM Platform", "ARM"), 14, 5, 128, 32, **_UNIFIED),
    "adreno": report(
        "QUALCOMM Adreno(TM)", ("QUALCOMM Snapdragon(TM)", "QUALCOMM"), 3, 1, 1024, 32, **_UNIFIED
    ),
    "gtx1080": report("GeForce GTX 1080", _NVIDIA, 20, 1733, 1024, 48, capability=(6, 1)),
    "t4": report("Tesla T4", _NVIDIA, 40, 1590, 1024, 48, capability=(7, 5)),
    "rtx3090": report("GeForce RTX 3090", _NVIDIA, 82, 1695, 1024, 48, capability=(8, 6)),
    "unknown": report("Chip 1", ("Other", "Other"), 4, 0, 64, 32),
}
DESCRIBED = {name: describe(device) for name, device in REPORTS.items()}
