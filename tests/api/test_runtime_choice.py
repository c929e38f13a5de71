"""Which device and which runtime a call gets."""

import asyncio
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv import DeviceError, Runtime
from graphconv.api.current import current_runtime
from graphconv.scheduler.device import choice as device_choice
from graphconv.scheduler.device.compiler import BuildError
from tests.support.runtimes import case, run_script


@pytest.fixture
def device():
    return current_runtime().device


def test_a_device_is_named_in_many_ways(device, monkeypatch):
    index = graphconv.devices().index(device)
    kind = "gpu" if device.type & cl.device_type.GPU else "cpu"
    context = cl.Context([device])
    name = device.name.strip()[1:].upper()
    for spec in (index, np.int64(index), str(index), device, name, kind, context):
        with Runtime(spec) as runtime:
            assert runtime.device.name == device.name
    assert runtime.context == context
    monkeypatch.setenv("GRAPHCONV_DEVICE", str(index))
    assert Runtime().device == device


@pytest.mark.parametrize("spec", ["no such chip", 99, -1])
def test_an_unknown_device_gets_the_list_of_real_ones(device, monkeypatch, spec):
    with pytest.raises(DeviceError, match="matches no device") as caught:
        Runtime(spec)
    assert device.name.strip() in str(caught.value)
    monkeypatch.setenv("GRAPHCONV_DEVICE", str(spec))
    with pytest.raises(DeviceError, match="GRAPHCONV_DEVICE="), Runtime():
        pass


def test_pyopencl_ctx_is_honoured(device, monkeypatch):
    monkeypatch.delenv("GRAPHCONV_DEVICE", raising=False)
    platform = cl.get_platforms().index(device.platform)  # two drivers can have one name
    monkeypatch.setenv("PYOPENCL_CTX", f"{platform}:{device.name}")
    assert Runtime().device.name == device.name
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(DeviceError, match="PYOPENCL_CTX="), Runtime():
        pass


def test_a_device_that_cannot_build_is_skipped(device, monkeypatch, caplog):
    monkeypatch.setattr(device_choice, "_proven", set())
    outcomes = [BuildError("unknown target CPU")] * 2 + [None]
    with mock.patch.object(device_choice, "try_out", side_effect=outcomes):
        with pytest.raises(DeviceError, match=r"(?s)unknown target CPU.*conda install"):
            device_choice.open_device([device])
        assert device_choice.open_device([device, device])[1] == device
    assert "unknown target CPU" in caplog.text


def test_import_opens_no_device_and_a_missing_driver_gets_the_line_to_install_one():
    finished = run_script("""
        from graphconv.scheduler.device import forks
        print(forks._driver_loaded, threading.active_count())
        cl.get_platforms = list
        print(graphconv.devices())
        graphconv.sync.forward(case().x, case().w)
    """)
    assert finished.stdout == "False 1\n[]\n"
    assert "DeviceError: no OpenCL device was found" in finished.stderr
    assert "install" in finished.stderr.splitlines()[-1]


async def test_calls_take_the_named_then_the_entered_then_the_default_runtime():
    async def in_a_task():
        return current_runtime()

    built_in, chosen, named = current_runtime(), Runtime(), Runtime()
    graphconv.set_default_runtime(chosen)
    try:
        stranger = asyncio.create_task(in_a_task())
        async with Runtime() as outer:
            with Runtime() as inner:
                assert await asyncio.create_task(in_a_task()) is inner
                assert current_runtime(named) is named
            assert current_runtime() is outer
        assert current_runtime() is await stranger is chosen
        assert current_runtime(None, chosen.context) is chosen
        kept = current_runtime(None, named.context)
        assert kept.context == named.context
        assert current_runtime(None, named.context) is kept
    finally:
        graphconv.set_default_runtime(None)
    assert current_runtime() is built_in


async def test_tasks_drive_different_runtimes_at_once(monkeypatch):
    c = case()

    async def convolve(**options):
        async with Runtime(**options) as runtime:
            with graphconv.profile() as profile:
                assert_array_equal(await graphconv.forward(c.x, c.w, padding=1), c.y)
            assert profile.plans[0]._state is runtime._state
            return runtime._target.backend

    monkeypatch.setenv("GRAPHCONV_BACKEND", "portable")
    assert await asyncio.gather(convolve(), convolve(backend="cpu")) == ["portable", "cpu"]


async def test_only_the_last_block_to_end_closes_a_runtime():
    built_in = current_runtime()

    def in_a_thread():
        with runtime:
            pass

    async with Runtime() as runtime:
        with Runtime() as other:
            with runtime:
                async with runtime:
                    pass
                assert current_runtime() is runtime
            assert current_runtime() is other
        await asyncio.get_running_loop().run_in_executor(None, in_a_thread)
        assert current_runtime() is runtime
        await graphconv.to_device(case().x)
    assert current_runtime() is built_in
    with pytest.raises(DeviceError, match="closed"):
        await runtime.to_device(case().x)
