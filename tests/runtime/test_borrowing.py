"""Which host inputs the kernels read in place."""

import asyncio
import mmap
import threading
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.run import dispatcher
from graphconv.scheduler.run.memory.host_copy import is_revocable
from graphconv.scheduler.run.transfers import StagedInput
from graphconv.scheduler.threads import waiting
from tests.support.runtimes import case, drained, holding_kernels, until


def staging():
    return mock.patch.object(StagedInput, "stage", autospec=True, side_effect=StagedInput.stage)


def test_only_known_owners_are_trusted(runtime):
    c = case(batch=400)
    result = graphconv.sync.forward(c.x, c.w, padding=1, runtime=runtime)
    for array in (c.x, c.x[1:].T, result, result[1:], np.frombuffer(bytes(8))):
        assert not is_revocable(array)
    for array in (
        np.ndarray(8, "u1", mmap.mmap(-1, 8))[1:],
        np.ndarray(8, "u1", bytearray(8)),
        np.frombuffer(bytearray(8)),
        np.from_dlpack(c.x),
    ):
        assert is_revocable(array)


@pytest.mark.usefixtures("copies_on_the_host")
async def test_a_tensor_may_move_once_its_cancelled_call_has_raised(runtime):
    c = case(batch=400)
    x = pytest.importorskip("torch").tensor(c.x)
    with staging() as staged, holding_kernels(runtime) as gate:
        task = asyncio.create_task(graphconv.forward(x, c.w, padding=1, runtime=runtime))
        await until(gate.reached.is_set)
        task.cancel()
        await asyncio.wait([task])
        assert "x" in [call.args[0].operand.name for call in staged.call_args_list]
        x.share_memory_()
    await drained(runtime)


def test_a_blocking_call_borrows_a_tensor_and_outlasts_its_kernels(runtime):
    if not runtime._state.engine.driver.shares_host_memory:
        pytest.skip("this device copies every input")
    c = case(batch=400)
    x = pytest.importorskip("torch").tensor(c.x)
    with staging() as staged:
        assert_array_equal(graphconv.sync.forward(x, c.w, padding=1, runtime=runtime), c.y)
    assert not staged.called

    async def interrupt(*_, **__):
        gate.reached.wait()
        raise KeyboardInterrupt

    async def release_and_wait(future):
        threading.Thread(target=gate.release).start()
        await waiting.wait_uninterrupted(future)

    with (
        holding_kernels(runtime) as gate,
        mock.patch.multiple(dispatcher, until_done=interrupt, wait_uninterrupted=release_and_wait),
    ):
        with pytest.raises(KeyboardInterrupt):
            graphconv.sync.forward(x, c.w, padding=1, runtime=runtime)
        assert runtime.stats().runs_in_flight == 0
