"""The device at hand, running or emulating one of Hopper's back ends."""

from dataclasses import replace

import pytest

from tests.support import serial


def hopper_target(backend):
    """With three compute units, so that resident work-groups take several tiles."""
    target = serial.target(backend=backend)
    if target.device.is_gpu and target.device.compute_capability != (9, 0):
        pytest.skip("this GPU has no wgmma, and too little local memory to emulate it")
    return replace(target, device=replace(target.device, compute_units=3))
