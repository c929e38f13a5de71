"""Odd host arrays and device arrays give the results of plain ones."""

import asyncio

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal
from pyopencl.array import Array, to_device

import graphconv
from graphconv import ProblemError
from graphconv.problem.reference import reference
from graphconv.scheduler.run.memory import host_copy
from tests.support.runtimes import Gate, case, integers, run_script, until


def shifted(array, offset):
    raw = np.zeros(array.nbytes + offset, np.uint8)
    moved = raw[offset:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def mapped(array, folder, mode):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode=mode)


WRITABLE_FORMS = {
    "fortran": lambda a, _: np.asfortranarray(a),
    "reversed": lambda a, _: a[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "gapped": lambda a, _: np.repeat(a, 2, -1)[..., ::2],
    "big-endian": lambda a, _: a.astype(">f4"),
    "unaligned": lambda a, _: shifted(a, 1),
    "aligned to one element": lambda a, _: shifted(a, 4),
    "mapped": lambda a, folder: mapped(a, folder, "r+"),
}


class OnlyArray:
    def __init__(self, array):
        self.__array__ = array.__array__


class OnlyDlpack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


INPUT_FORMS = WRITABLE_FORMS | {
    "read-only": lambda a, _: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "mapped read-only": lambda a, folder: mapped(a, folder, "r"),
    "__array__": lambda a, _: OnlyArray(a),
    "DLPack": lambda a, _: OnlyDlpack(a),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
async def test_an_odd_input_gives_the_same_result(runtime, tmp_path, form):
    c = case()
    x, w = (INPUT_FORMS[form](array, tmp_path) for array in (c.x, c.w))
    assert_array_equal(await graphconv.forward(x, w, padding=1, runtime=runtime), c.y, strict=True)
    assert_array_equal((await runtime.to_device(x)).get(), c.x, strict=True)


@pytest.mark.parametrize("form", [*WRITABLE_FORMS, "DLPack"])
async def test_an_odd_out_is_filled_and_returned(runtime, tmp_path, form):
    c = case()
    plain = np.full_like(c.y, np.nan)
    out = INPUT_FORMS[form](plain, tmp_path)
    if form == "DLPack" and not np.from_dlpack(plain).flags.writeable:  # as in NumPy 2.0
        with pytest.raises(ProblemError, match="read-only"):
            await graphconv.forward(c.x, c.w, padding=1, out=out, runtime=runtime)
        return
    assert await graphconv.forward(c.x, c.w, padding=1, out=out, runtime=runtime) is out
    assert_array_equal(plain if form == "DLPack" else out, c.y)


async def test_zero_strides_and_one_array_as_two_inputs(runtime):
    c = case()
    y = await graphconv.forward(np.broadcast_to(c.x[1], c.x.shape), c.w, padding=1, runtime=runtime)
    assert_array_equal(y, [c.y[1]] * 2)
    expected = reference(graphconv.Problem("forward", c.w.shape, c.w.shape, padding=1), c.w, c.w)
    for w in (c.w, await runtime.to_device(c.w)):
        y = await graphconv.forward(w, w, padding=1, runtime=runtime)
        assert_array_equal(await runtime.to_host(y), expected)


async def test_an_out_may_interleave_with_an_input(runtime):
    c = case()
    both = np.repeat(c.x, 2, -1)
    await graphconv.forward(both[..., ::2], c.w, padding=1, out=both[..., 1::2], runtime=runtime)
    assert_array_equal(both[..., 1::2], c.y)


async def test_torch_tensors_are_taken():
    torch = pytest.importorskip("torch")
    c = case()
    x, w = torch.from_numpy(c.x), torch.from_numpy(c.w)
    assert_array_equal(await graphconv.forward(x, w, padding=1), c.y)
    y = await graphconv.forward(x.bfloat16(), w.bfloat16(), padding=1)
    assert_array_equal(y, c.y.astype(ml_dtypes.bfloat16), strict=True)
    with pytest.raises(ProblemError, match="detach"):
        await graphconv.forward(x, w.requires_grad_(), padding=1)


@pytest.mark.parametrize("dtype", ["f4", ">f4", ml_dtypes.bfloat16])
def test_a_large_copy_is_split_between_threads(monkeypatch, dtype):
    monkeypatch.setattr(host_copy, "usable_cores", lambda: 16)
    copier, whole = host_copy.HostCopier(), integers((3, 1001, 2003), dtype=dtype)
    for source in (whole, whole[:, ::-1].T, whole[:1]):
        target = np.zeros(source.shape, source.dtype.newbyteorder("="))
        copier.copy(target, source)
        assert np.array_equal(target, source)
    assert copier.workers.stop()


async def test_a_device_input_gives_a_device_result_on_its_queue():
    c = case()
    context = cl.Context([graphconv.Runtime().device])
    queue = cl.CommandQueue(context)
    y = await graphconv.forward(c.x, to_device(queue, c.w), padding=1)
    assert isinstance(y, Array)
    assert y.queue == queue
    assert_array_equal(y.get(), c.y, strict=True)
    on_host = await graphconv.forward(to_device(queue, c.x), c.w, padding=1, out=c.y * 0)
    assert_array_equal(on_host, c.y)


def device_view(runtime, base, view):
    """`base` on the device, and the device's twin of its NumPy `view`."""
    whole = to_device(cl.CommandQueue(runtime.context), base)
    offset = view.ctypes.data - base.ctypes.data
    layout = {"data": whole.data, "offset": offset, "strides": view.strides}
    return whole, Array(whole.queue, view.shape, view.dtype, **layout)


DEVICE_VIEWS = {
    "offset": lambda raw: raw.view("f4")[3:515].reshape(2, 4, 8, 8),
    "gapped": lambda raw: raw.view("f4").reshape(2, 4, 8, 16)[..., 1::2],
    "reversed": lambda raw: raw.view("f4")[:512].reshape(2, 4, 8, 8)[::-1, :, :, ::-1],
    "fortran": lambda raw: raw.view("f4")[:512].reshape(8, 8, 4, 2).T,
    "unaligned": lambda raw: raw[1:2049].view("f4").reshape(2, 4, 8, 8),
}


@pytest.mark.parametrize("form", DEVICE_VIEWS)
async def test_device_views_are_read_and_filled_in_place(runtime, form):
    c, base = case(), np.full(4096, 0xEE, np.uint8)
    view = DEVICE_VIEWS[form](base)
    whole, out = device_view(runtime, base, view)
    view[...] = c.x
    _, x = device_view(runtime, base, view)
    assert await graphconv.forward(x, c.w, padding=1, out=out, runtime=runtime) is out
    view[...] = c.y
    assert_array_equal(whole.get(), base)
    assert_array_equal(await runtime.to_host(out), c.y)


@pytest.mark.parametrize("through", ["queue", "events"])
async def test_a_call_waits_for_the_callers_commands_and_holds_up_no_other(runtime, through):
    c, queue = case(), cl.CommandQueue(runtime.context)
    x, source = await runtime.to_device(c.x * 0), await runtime.to_device(c.x)
    x = x.with_queue(queue) if through == "queue" else x
    with Gate(runtime.context) as gate:
        event = cl.enqueue_copy(
            queue, x.data, source.data, byte_count=x.nbytes, wait_for=[gate.event]
        )
        if through == "events":
            x.add_event(event)
        held = asyncio.create_task(graphconv.forward(x, c.w, padding=1, runtime=runtime))
        await until(lambda: runtime.stats().runs_in_flight)
        free = await runtime.to_device(c.x)
        for operand in (c.x, free):
            y = await graphconv.forward(operand, c.w, padding=1, runtime=runtime)
            assert_array_equal(await runtime.to_host(y), c.y)
        assert not held.done()
    assert_array_equal((await held).get(), c.y)


async def test_device_arrays_that_cannot_be_used_are_refused(runtime):
    c = case()
    x, w = await runtime.to_device(c.x), await runtime.to_device(c.w)
    context = cl.Context([runtime.device])
    foreign = to_device(cl.CommandQueue(context), c.w)
    alias = Array(x.queue, x.shape, x.dtype, data=x.base_data.get_sub_region(0, x.nbytes))
    beyond = Array(x.queue, x.shape, x.dtype, data=w.base_data)
    for operands, options, message in [
        ((x, foreign), {}, "x and w are in different OpenCL contexts"),
        ((c.x, foreign), {"runtime": runtime}, "another OpenCL context"),
        ((x, w), {"out": x}, "overlaps x"),
        ((x, w), {"out": alias}, "overlaps x"),
        ((beyond, w), {}, "x reaches from byte 0 to 2048"),
    ]:
        with pytest.raises(ProblemError, match=message):
            await graphconv.forward(*operands, padding=1, **options)
    assert_array_equal(x.get(), c.x)


@pytest.mark.parametrize("array", [np.array(2.5), np.arange(7), np.array([True]), np.ones((2, 0))])
async def test_any_numbers_go_to_the_device_and_back(runtime, array):
    there = await graphconv.to_device(array, runtime=runtime)
    assert there.context == runtime.context
    copy = await graphconv.to_host(there, runtime=runtime)
    assert_array_equal(copy, array, strict=True)


@pytest.mark.parametrize("backend", [None, "portable"])
def test_arrays_that_are_aligned_only_to_an_element_work_on_every_back_end(backend):
    finished = run_script(f"""
        from pyopencl.array import Array
        from tests.api.test_arrays import shifted
        x, w = integers((2, 9, 9, 16)), integers((16, 3, 3, 1), 1)
        options = dict(padding=1, groups=16, layout="NHWC")
        expected = reference(graphconv.Problem("forward", x.shape, w.shape, **options), x, w)
        with graphconv.Runtime(backend={backend!r}) as runtime:
            x, w = shifted(x, 4), shifted(w, 4)
            wrapped = cl.Buffer(runtime.context, cl.mem_flags.USE_HOST_PTR, hostbuf=x)
            for x in (x, Array(runtime.context, x.shape, x.dtype, data=wrapped)):
                y = graphconv.sync.to_host(graphconv.sync.forward(x, w, **options))
                print((y == expected).all())
    """)
    assert (finished.returncode, finished.stdout) == (0, "True\nTrue\n"), finished.stderr


async def test_a_warm_call_makes_every_check_of_a_cold_one(runtime):
    c = case()
    x, w = await runtime.to_device(c.x), await runtime.to_device(c.w)
    for good in ((c.x, c.w), (x, w), (c.x.astype(">f4"), w)):
        await graphconv.forward(*good, padding=1, runtime=runtime)
    for operand, padding, message in [
        (x, True, "padding"),
        (x, 1.0, "padding"),
        (Array(x.queue, x.shape, ">f4", data=x.data), 1, "byte order"),
        (Array(x.queue, x.shape, x.dtype, data=w.data), 1, "x reaches from"),
    ]:
        with pytest.raises(ProblemError, match=message):
            await graphconv.forward(operand, w, padding=padding, runtime=runtime)
