"""Large host results that a discrete device writes with no copy on the host."""

import asyncio
import ctypes
import gc
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

from graphconv.scheduler import page_lock
from graphconv.scheduler.device import process
from graphconv.scheduler.run import results as lending
from graphconv.scheduler.run.host_copy import HostCopier
from tests.support.runtimes import open_runtime, run_script, until

CELLS = lending.LEAST_LOCKED_BYTES // 4


@pytest.fixture
def locking():
    runtime = open_runtime(staged=True)
    if not runtime._state.engine.driver.locks_host_memory:
        pytest.skip("this driver or system cannot lock ordinary memory safely")
    gc.collect()
    yield runtime
    runtime.close()


def copies():
    return mock.patch.object(HostCopier, "copy", autospec=True, side_effect=HostCopier.copy)


def ramp(start, cells=CELLS):
    return np.arange(start, start + cells, dtype=np.int32)


async def test_a_large_result_is_not_copied_and_outlives_the_runtime(locking):
    there = await locking.to_device(ramp(1))
    with copies() as copy:
        result = await locking.to_host(there)
    assert not copy.called
    buffer = cl.Buffer.from_int_ptr(result.base.base._block.lock.handle)
    assert buffer.reference_count == 2
    key = id(result.base.base._block.host)
    assert key in page_lock._held
    await locking.aclose()
    assert buffer.reference_count == 1, "another would keep the context alive"
    assert key not in page_lock._held
    assert_array_equal(result, ramp(1))


async def test_memory_that_cannot_be_locked_still_gets_the_result(locking):
    refusing = mock.Mock(**{"clCreateBuffer.return_value": None})
    with mock.patch.object(page_lock, "_library", return_value=refusing):
        assert_array_equal(await locking.to_host(await locking.to_device(ramp(2))), ramp(2))
        await locking.aclose()
    assert refusing.clCreateBuffer.called
    assert not refusing.clReleaseMemObject.called


def test_locking_lets_other_threads_run():
    assert not page_lock._library()._func_flags_ & ctypes._FUNCFLAG_PYTHONAPI


async def test_results_past_the_allowance_are_copied(locking, monkeypatch):
    held = lending.MOST_LOCKED_BYTES - lending.locked_room()
    monkeypatch.setattr(lending, "MOST_LOCKED_BYTES", held + 3 * lending.LEAST_LOCKED_BYTES)

    def is_restored():
        gc.collect()
        return lending.locked_room() >= 3 * lending.LEAST_LOCKED_BYTES

    there = [await locking.to_device(ramp(start)) for start in range(8)]
    for _ in range(2):  # dropping the results restores the allowance
        with copies() as copy:
            results = await asyncio.gather(*map(locking.to_host, there[:-1]))
            results.append(await locking.to_host(there[-1]))
        assert copy.call_count == 5
        assert_array_equal(results, [ramp(start) for start in range(8)])
        del results, copy
        await until(is_restored)


async def test_held_results_do_not_raise_what_a_call_needs(locking, monkeypatch):
    monkeypatch.setattr(lending, "MOST_LOCKED_BYTES", 2 * lending.LEAST_LOCKED_BYTES)
    there = await locking.to_device(ramp(0))
    locking._state.engine.pool.limit = 2 * there.nbytes
    assert_array_equal([await locking.to_host(there) for _ in range(4)], [ramp(0)] * 4)


async def test_memory_that_is_freed_and_locked_again_gets_the_new_result(locking):
    for start in range(20):
        expected = ramp(start, 10 * CELLS)  # so large that the system maps the same addresses
        assert_array_equal(await locking.to_host(await locking.to_device(expected)), expected)
        locking._state.engine.pool.clear()


def test_a_fork_spoils_neither_the_child_s_result_nor_the_parent_s_next():
    finished = run_script("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        runtime, ones = open_runtime(staged=True), np.ones(4 << 20, np.int32)
        def round_trip(value):
            there = graphconv.sync.to_device(value * ones, runtime=runtime)
            return graphconv.sync.to_host(there, runtime=runtime)
        result, (reader, writer) = round_trip(1), os.pipe()
        if not os.fork():
            os.read(reader, 1)
            print((result == 1).all(), flush=True)
            os._exit(0)
        result += 5
        del result
        print([bool((round_trip(value) == value).all()) for value in (2, 3)], flush=True)
        os.write(writer, b".")
        print(os.wait()[1])
    """)
    assert (finished.stdout, finished.stderr) == ("[True, True]\nTrue\n0\n", "")


@pytest.mark.parametrize(
    ("release", "expected"),
    [("4.4.0", False), ("5.4.0-216-generic", False), ("5.12", True), ("6.1.0", True), ("", False)],
)
def test_only_a_recent_linux_is_trusted_with_a_fork(release, expected, monkeypatch):
    monkeypatch.setattr(process, "sys", mock.Mock(platform="linux"))
    monkeypatch.setattr(process, "os", mock.Mock(uname=lambda: mock.Mock(release=release)))
    assert process.fork_copies_locked_pages() is expected
