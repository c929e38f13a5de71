"""Homes that cannot be written, and devices whose memory is the host's."""

import os
from unittest import mock

import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

from graphconv.scheduler.device import native, pocl_cache
from graphconv.scheduler.run.memory.host_copy import HostCopier
from tests.support import serial
from tests.support.runtimes import (
    ARITHMETIC,
    diamond,
    diamond_result,
    integers,
    open_runtime,
    plan_of,
    run_script,
)


def test_the_first_call_works_in_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # below which not even root can write
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    for name in ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "GRAPHCONV_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    finished = run_script("""
        import os
        db = graphconv.sync.backward_bias(np.arange(6, dtype="f").reshape(1, 2, 3))
        print(db.tolist(), "POCL_CACHE_DIR" in os.environ)
    """)
    assert finished.stdout == "[3.0, 12.0] False\n", finished.stderr
    assert not list((tmp_path / "temporary").glob("graphconv-*"))


def test_pocl_gets_another_folder_when_its_disk_is_full(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    assert pocl_cache.pocl_cache.__wrapped__() == tmp_path
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=4096)):
        other = pocl_cache.pocl_cache.__wrapped__()
        pocl_cache.warn_of_lost_cache.__wrapped__()
    assert other != tmp_path
    assert os.access(other, os.W_OK)
    assert "its disk is full" in caplog.text


def test_trouble_with_pyopencls_cache_does_not_turn_it_off(monkeypatch):
    program = serial.built(ARITHMETIC)
    native.make_kernel(program, "step_by")
    broken = mock.MagicMock(**{"__getitem__.side_effect": OSError("database is locked")})
    monkeypatch.setattr("pyopencl.invoker.invoker_cache", broken, raising=False)
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    assert native.make_kernel(program, "step_by").num_args == 4
    assert broken.__getitem__.called
    assert not cl._PYOPENCL_NO_CACHE


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("integrated_gpu", [False, True])
async def test_unified_memory_costs_at_most_one_copy_each_way(integrated_gpu, has_out):
    x, real_copy = integers(100_000), HostCopier.copy
    async with open_runtime(staged=integrated_gpu, unified=True) as runtime:
        if not runtime._state.engine.info.has_unified_memory:
            pytest.skip("this device has memory of its own")
        plan = plan_of(runtime, diamond(x.size))
        await plan(x)
        with (
            mock.patch.object(cl, "enqueue_copy", wraps=cl.enqueue_copy) as by_driver,
            mock.patch.object(HostCopier, "copy", autospec=True, side_effect=real_copy) as by_host,
        ):
            y = await plan(x, out=x * 0 if has_out else None)
        assert_array_equal(y, diamond_result(x))
        copies = (0, has_out) if runtime._state.engine.driver.shares_host_memory else (2, 0)
        assert (by_driver.call_count, by_host.call_count) == copies


def test_dropping_a_pinned_array_submits_its_unmapping():
    with open_runtime(staged=True) as runtime:
        array = runtime.empty_pinned(100_000)
        queue = array.base.base.queue = mock.Mock()
        del array
        queue.flush.assert_called_once()
