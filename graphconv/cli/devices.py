"""`graphconv devices`."""

from collections.abc import Sequence

import pyopencl as cl

from graphconv.cli.status import Status
from graphconv.cli.terminal import print_table
from graphconv.errors import DeviceError, ProblemError
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import native_backends
from graphconv.problem.arguments import quoted
from graphconv.scheduler.device.choice import candidates, devices, open_device, unusable_reason
from graphconv.scheduler.device.description import describe

_HEADER = ("index", "default", "name", "kind", "driver", "units", "memory", "back ends")


def list_devices(words: Sequence[str]) -> Status:
    if words:
        raise ProblemError(f"devices takes no arguments, but got {quoted(words[0])}")
    listed = devices()
    try:
        _, default = open_device(candidates(None))
    except DeviceError:
        if listed:  # the list says what there is to choose from
            _print(listed, None)
        raise
    _print(listed, default)
    return Status.PASSED


def _print(listed: list[cl.Device], default: cl.Device | None) -> None:
    rows = []
    for index, device in enumerate(listed):
        info, reason = describe(device), unusable_reason(device)
        backends = ", ".join(native_backends(Target(info)))
        rows.append(
            (
                str(index),
                "*" if device == default else "",
                info.name,
                "GPU" if info.is_gpu else "CPU",
                info.driver,
                str(info.compute_units),
                f"{info.global_bytes / 2**30:.1f} GiB",
                backends if reason is None else f"unusable: {' '.join(reason.split())[:300]}",
            )
        )
    print_table(_HEADER, rows)
