"""Reads a device's limits."""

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
    )
