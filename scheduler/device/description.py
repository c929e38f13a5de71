"""Reads a device's limits."""

from contextlib import suppress
from dataclasses import replace

import pyopencl as cl

from graphconv.scheduler.device.driver import is_llvmpipe, is_nvidia, is_pocl
from graphconv.scheduler.plan.device_info import DeviceInfo

MINIMUM_ALIGNMENT = 256


def describe(device: cl.Device) -> DeviceInfo:
    extensions = device.extensions.split()
    capability = None
    # PoCL's CUDA device has the extension too, but neither NVIDIA's options nor its inline PTX.
    if is_nvidia(device.platform) and "cl_nv_device_attribute_query" in extensions:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
    is_cpu = bool(device.type & cl.device_type.CPU) and not is_llvmpipe(device)
    is_pocl_cpu = is_cpu and is_pocl(device.platform)
    info = DeviceInfo(
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        driver=f"{device.platform.name.strip()} {device.driver_version.strip()}",
        is_gpu=not is_cpu,
        compute_units=device.max_compute_units,
        clock_mhz=device.max_clock_frequency,
        vector_width=device.native_vector_width_float,
        max_work_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        global_bytes=device.global_mem_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        alignment=max(MINIMUM_ALIGNMENT, device.mem_base_addr_align // 8),
        has_float64="cl_khr_fp64" in extensions,
        compute_capability=capability,
        cpu_features=_cpu_features() if is_pocl_cpu else (),
        # PoCL reports the specification's least, but passes each argument by its address.
        max_argument_bytes=max(device.max_parameter_size, 4096 * is_pocl_cpu),
        has_unified_memory=_has_unified_memory(device),
    )
    if is_cpu:
        return info
    return replace(info, compute_units=-(-info.compute_units // info.defaults.reported_per_unit))


def _has_unified_memory(device: cl.Device) -> bool:
    with suppress(cl.Error):  # OpenCL 2.0 deprecated the query
        return bool(device.host_unified_memory)
    return False


def _cpu_features() -> tuple[str, ...]:
    """No driver reports them, so the host is asked. PoCL's compiler takes inline assembly."""
    flags = []
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        flags = next((line for line in lines if line.startswith("flags")), "").split()
    return tuple(name for name in ("avx512_bf16", "avx512_vnni", "avx_vnni") if name in flags)
