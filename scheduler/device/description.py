"""Reads a device's limits."""

from contextlib import suppress

import pyopencl as cl

from graphconv.scheduler.plan.device_info import DeviceInfo

MINIMUM_ALIGNMENT = 256


def describe(device: cl.Device) -> DeviceInfo:
    extensions = device.extensions.split()
    capability = None
    if "cl_nv_device_attribute_query" in extensions:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
    return DeviceInfo(
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
        is_gpu=not device.type & cl.device_type.CPU,
        compute_units=device.max_compute_units,
        clock_mhz=device.max_clock_frequency,
        vector_width=device.native_vector_width_float,
        max_work_group_size=device.max_work_group_size,
        local_bytes=device.local_mem_size,
        global_bytes=device.global_mem_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        alignment=max(MINIMUM_ALIGNMENT, device.mem_base_addr_align // 8),
        has_float64="cl_khr_fp64" in extensions,
        compute_capability=capability,
        cpu_features=_cpu_features(device),
    )


def _cpu_features(device: cl.Device) -> tuple[str, ...]:
    """No driver reports them, so the host is asked. PoCL's compiler takes inline assembly."""
    is_host = device.type & cl.device_type.CPU and device.host_unified_memory
    if is_host and device.platform.name.startswith("Portable Computing Language"):
        with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
            flags = next((line for line in lines if line.startswith("flags")), "").split()
            return tuple(
                name for name in ("avx512_bf16", "avx512_vnni", "avx_vnni") if name in flags
            )
    return ()
