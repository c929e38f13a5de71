"""From a driver's report to a family, its rates and its rank."""

from itertools import pairwise

import pyopencl as cl
import pytest

from graphconv.errors import DeviceError
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import native_backends
from graphconv.scheduler.device import choice
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.driver import driver_of
from graphconv.scheduler.device.trial import try_out
from tests.devices.reports import CPU, DESCRIBED, POCL, REPORTS, report

NOMINAL_TFLOPS = {
    "uhd630": (("intel", "gen9"), 0.44),
    "iris-xe": (("intel",), 2.0),
    "a770": (("intel", "arc"), 19.7),
    "b580": (("intel", "xe2"), 14.6),
    "gfx906": (("amd",), 13.8),
    "gfx90a": (("amd",), 22.6),
    "gfx1030": (("amd", "rdna"), 23.0),
    "m1": (("apple",), 2.6),
    "mali": (("mali",), 0.76),
    "adreno": (("adreno",), 1.2),
    "gtx1080": (("nvidia",), 8.9),
    "t4": (("nvidia", "half-width"), 8.1),
    "rtx3090": (("nvidia",), 35.6),
}


@pytest.mark.parametrize("name", NOMINAL_TFLOPS)
def test_a_gpu_is_modelled_near_its_peak(name):
    family, tflops = NOMINAL_TFLOPS[name]
    assert DESCRIBED[name].family == family
    assert Target(DESCRIBED[name]).flops / 1e12 == pytest.approx(tflops, rel=0.25)


def test_a_figure_falls_back_from_architecture_to_vendor_to_generic():
    arc, intel, generic = (DESCRIBED[name].defaults for name in ("a770", "iris-xe", "unknown"))
    assert arc.unit_bandwidth != intel.unit_bandwidth
    assert arc.lanes == intel.lanes != generic.lanes
    assert arc.launch_s == generic.launch_s


def test_pocls_cuda_device_is_not_taken_for_nvidias_driver():
    device = report("NVIDIA H100", POCL, 132, 1980, 1024, 48, capability=(9, 0))
    assert describe(device).compute_capability is None
    assert native_backends(Target(describe(device))) == ["portable"]
    assert not driver_of(device).launches_without_events


def test_only_the_tested_driver_launches_past_pyopencl():
    bypassing = {name for name, each in REPORTS.items() if driver_of(each).launches_without_events}
    assert bypassing == {"gtx1080", "t4", "rtx3090"}


def test_apples_ticks_and_adrenos_fma():
    assert driver_of(REPORTS["m1"]).nanoseconds(3 * 10**15 + 3) == 125 * 10**15 + 125
    assert driver_of(REPORTS["gfx906"]).nanoseconds(7) == 7
    assert "-DEMULATES_FMA" in driver_of(REPORTS["adreno"]).build_options


def test_devices_rank_from_discrete_gpus_to_emulators():
    intel = ("Intel(R) OpenCL", "Intel(R) Corporation")
    ranked = [
        REPORTS["gfx1030"],
        REPORTS["a770"],
        REPORTS["iris-xe"],
        report("cpu", POCL, 8, 3000, 4096, 512, type=CPU),
        report("Core i7", intel, 8, 4000, 8192, 32, type=CPU),
        report(
            "FPGA Emulation Device", intel, 64, 4000, 8192, 256, type=cl.device_type.ACCELERATOR
        ),
    ]
    assert all(choice._merit(better) > choice._merit(worse) for better, worse in pairwise(ranked))


def test_clover_is_passed_over():
    clover = report("AMD", ("Clover", "Mesa"), 8, 900, 256, 32, opencl_c_version="OpenCL C 1.1 ")
    with pytest.raises(DeviceError, match=r"it has OpenCL C 1\.1, and the kernels need 1\.2"):
        try_out(None, clover)


def test_llvmpipe_is_used_only_if_named_and_then_as_a_gpu(monkeypatch):
    device = report("llvmpipe (LLVM 15)", ("rusticl", "Mesa/X.org"), 8, 300, 1024, 32, type=CPU)
    monkeypatch.setattr(choice, "devices", lambda: [device])
    for name in ("GRAPHCONV_DEVICE", "PYOPENCL_CTX"):
        monkeypatch.delenv(name, raising=False)
    for spec in (None, "cpu"):
        with pytest.raises(DeviceError, match="65,535 turns"):
            choice.candidates(spec)
    assert choice.candidates("llvmpipe") == [device]
    assert native_backends(Target(describe(device))) == ["portable"]
