"""Lists the devices, and opens the best one that can run our kernels."""

import logging
import os
import sys
from contextlib import nullcontext, suppress
from numbers import Integral
from typing import TypeAlias

import pyopencl as cl

from graphconv.errors import DeviceError, ProblemError
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.driver import is_llvmpipe, is_pocl
from graphconv.scheduler.device.forks import claim_driver
from graphconv.scheduler.device.host import leaving_host_as_found, pinning_pocl_threads
from graphconv.scheduler.device.pocl_cache import giving_pocl_a_cache, warn_of_lost_cache
from graphconv.scheduler.device.trial import try_out

logger = logging.getLogger("graphconv")

DeviceSpec: TypeAlias = str | int | cl.Device | cl.Context | None

_KINDS = {"gpu": cl.device_type.GPU, "cpu": cl.device_type.CPU}
_LLVMPIPE = "llvmpipe stops a kernel's loops after 65,535 turns, which makes long sums wrong"
_INSTALL_LINES = {
    "linux": "`sudo apt install pocl-opencl-icd` or `conda install -c conda-forge pocl`",
    "darwin": "`conda install -c conda-forge pocl pyopencl`",
    "win32": "`conda install -c conda-forge intel-opencl-rt`",
}

_proven: set[cl.Device] = set()


def devices() -> list[cl.Device]:
    """Every OpenCL device, in the drivers' order. `Runtime(device=i)` opens the one at index i."""
    claim_driver()
    found: list[cl.Device] = []
    platforms: list[cl.Platform] = []
    # The loader raises when it has no driver.
    with leaving_host_as_found(), giving_pocl_a_cache(), suppress(cl.Error):
        for platform in (platforms := cl.get_platforms()):
            with pinning_pocl_threads() if is_pocl(platform) else nullcontext(), suppress(cl.Error):
                found += platform.get_devices()
    if any(map(is_pocl, platforms)):
        warn_of_lost_cache()
    return list(dict.fromkeys(found))  # a platform can be listed twice


def candidates(spec: DeviceSpec) -> list[cl.Device]:
    """The devices that `spec` allows, best first. None leaves the choice to the environment."""
    claim_driver()
    if isinstance(spec, cl.Context):
        return sorted(spec.devices, key=_merit, reverse=True)
    if isinstance(spec, cl.Device):
        return [spec]
    if isinstance(spec, bool) or not isinstance(spec, str | Integral | None):
        raise ProblemError(
            f'device={spec!r} is not a device: pass "gpu", "cpu", an index into '
            "graphconv.devices(), part of a name, or a pyopencl Device or Context"
        )
    listed = devices()
    if not listed:
        raise DeviceError(f"no OpenCL device was found. {_install_advice()}")
    origin = "device"
    if spec is None:
        spec, origin = os.environ.get("GRAPHCONV_DEVICE") or None, "GRAPHCONV_DEVICE"
    if spec is None and os.environ.get("PYOPENCL_CTX"):
        return _from_pyopencl_ctx()
    matching = listed if spec is None else _matching(str(spec).strip().lower(), listed)
    if not matching:
        names = "; ".join(f"{i}: {device.name.strip()}" for i, device in enumerate(listed))
        raise DeviceError(f"{origin}={spec!r} matches no device. Choose one of these: {names}")
    if spec is None or str(spec).strip().lower() in _KINDS:
        matching = [device for device in matching if not is_llvmpipe(device)]
        if not matching:
            raise DeviceError(f"{_LLVMPIPE}, so it is used only if named. {_install_advice()}")
    return sorted(matching, key=_merit, reverse=True)


def open_device(
    choices: list[cl.Device], context: cl.Context | None = None
) -> tuple[cl.Context, cl.Device]:
    """The first of `choices` that can run our kernels, with its context."""
    reasons = []
    for device in choices:
        try:
            opened = _prove(device, context)
        except (cl.Error, DeviceError) as error:
            reasons.append(f"{device.name.strip()} cannot run graphconv's kernels: {error}")
            continue
        for reason in reasons:
            logger.warning("using %s, because %s", device.name.strip(), reason)
        if is_llvmpipe(device):
            logger.warning("%s: use it for tests only", _LLVMPIPE)
        return opened, device
    raise DeviceError("\n".join(["no OpenCL device is usable.", *reasons, _install_advice()]))


def unusable_reason(device: cl.Device) -> str | None:
    """Why `device` cannot run our kernels, or None if it can."""
    try:
        _prove(device, None)
    except (cl.Error, DeviceError) as error:
        return str(error)
    return None


def _prove(device: cl.Device, context: cl.Context | None) -> cl.Context:
    with leaving_host_as_found():
        context = context or cl.Context([device])
    if device not in _proven:
        try_out(context, device)
        _proven.add(device)
    return context


def _matching(text: str, listed: list[cl.Device]) -> list[cl.Device]:
    if text in _KINDS:
        return [device for device in listed if device.type & _KINDS[text]]
    if indexed := [device for index, device in enumerate(listed) if str(index) == text]:
        return indexed
    if text.lstrip("-").isdigit() and len(text) < 3:  # a wrong index, not a model number
        return []
    return [device for device in listed if text in f"{device.name} {device.platform.name}".lower()]


def _from_pyopencl_ctx() -> list[cl.Device]:
    try:
        return cl.choose_devices(interactive=False)
    except cl.Error as error:
        raise DeviceError(
            f"PYOPENCL_CTX={os.environ['PYOPENCL_CTX']!r} matches no device ({error}): "
            "unset it, or set GRAPHCONV_DEVICE"
        ) from error


def _merit(device: cl.Device) -> tuple[bool, bool, bool, int]:
    """GPUs, the discrete first; then CPUs, PoCL's first; then the rest, which are emulators."""
    info = describe(device)
    if not info.is_gpu:
        return False, True, is_pocl(device.platform), info.compute_units
    speed = info.compute_units * info.defaults.lanes * max(info.clock_mhz, 1)
    is_gpu = bool(device.type & cl.device_type.GPU)
    return is_gpu, is_gpu and not info.has_unified_memory, False, speed * is_gpu


def _install_advice() -> str:
    line = _INSTALL_LINES.get(sys.platform, _INSTALL_LINES["linux"])
    return f"Install your GPU's driver, or one for the CPU with {line}."
