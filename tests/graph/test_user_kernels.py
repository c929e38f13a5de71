"""The headers and the declared types of a user's kernel."""

import uuid

import numpy as np
import pyopencl as cl
import pytest
from ml_dtypes import bfloat16

import graphconv


def graph_of(source, dtype="float32", **options):
    graph = graphconv.Graph()
    (y,) = graph.kernel(source, "f", outputs=[(1, dtype)], global_size=1, **options)
    graph.output("y", y)
    return graph


@pytest.mark.parametrize(
    "include", ['#include "outer.h"', "# include <outer.h>", '#define H "outer.h"\n#include H']
)
async def test_a_new_plan_sees_a_changed_header(runtime, tmp_path, include):
    (tmp_path / "sub").mkdir()
    (tmp_path / "outer.h").write_text('#include "sub/middle.h"\n')
    guarded = '#ifndef M\n#define M\n#include "middle.h"\n#include "inner.h"\n#endif\n'
    (tmp_path / "sub" / "middle.h").write_text(guarded)
    source = include + "\nkernel void f(global float *y) { *y = VALUE; }"
    graph = graph_of(source, options=["-I", str(tmp_path)])
    for value in (1, 2):
        (tmp_path / "sub" / "inner.h").write_text(f"#define VALUE {value}\n")
        assert (await (await graphconv.plan(graph, runtime=runtime))())["y"] == value
    built = runtime.stats().programs_built
    await graphconv.plan(graph, runtime=runtime)
    assert runtime.stats().programs_built - built == ("#define H" in include)


def declaring(parameters, runtime):
    # A driver may report the parameters only when it compiles, so no case may come from a cache.
    unique = "" if runtime.device.type & cl.device_type.CPU else f"// {uuid.uuid4()}"
    return f"typedef float real; kernel void f({parameters}) {{}} {unique}"


@pytest.mark.parametrize(
    ("element", "taken", "refused"),
    [
        ("float", ["f4", "c8", "u1", "u4"], ["f8", "f2", "i4", "i1"]),
        ("half", ["f2", "u2"], [bfloat16, "f4"]),
        ("ushort", ["f2", bfloat16, "i2"], ["f4"]),
        ("int", ["i4", "u4", "i1"], ["i8", "f4"]),
        ("unsigned int", ["f4", "i4", "f2"], ["i8"]),
        ("uchar", ["f4", "?"], []),
        ("float4", ["f4", "c8"], []),
        ("real", ["f4"], []),
    ],
)
async def test_a_tensor_must_suit_its_pointer(runtime, element, taken, refused):
    source = declaring(f"global {element} *y", runtime)
    for dtype in taken:
        await graphconv.plan(graph_of(source, dtype), runtime=runtime)
    for dtype in refused:
        with pytest.raises(graphconv.ProblemError, match=f"passes a tensor of {np.dtype(dtype)};"):
            await graphconv.plan(graph_of(source, dtype), runtime=runtime)


async def test_each_use_of_one_kernel_is_checked(runtime):
    source = declaring("global float *y", runtime)
    graph = graph_of(source)
    graph.output("z", graph.kernel(source, "f", outputs=[(1, "int64")], global_size=1)[0])
    with pytest.raises(graphconv.ProblemError, match="a tensor of int64"):
        await graphconv.plan(graph, runtime=runtime)


@pytest.mark.parametrize(
    ("declared", "right", "wrong", "remedy"),
    [
        ("float", np.float32(2), np.float64(2), r"8 bytes where it takes 4; pass np\.float32"),
        ("long", np.uint64(2), np.int32(2), r"pass np\.int64"),
        ("float3", np.zeros((), "V16"), np.float32(2), r"cltypes\.make_float3"),
    ],
)
async def test_a_scalar_must_have_its_parameters_size(runtime, declared, right, wrong, remedy):
    source = declaring(f"global float *y, {declared} by", runtime)
    await graphconv.plan(graph_of(source, scalars=[right]), runtime=runtime)
    with pytest.raises(graphconv.ProblemError, match=remedy):
        await graphconv.plan(graph_of(source, scalars=[wrong]), runtime=runtime)


async def test_an_empty_launch_may_write_an_empty_output(runtime):
    graph, source = graphconv.Graph(), declaring("global float *y", runtime)
    graph.output("y", graph.kernel(source, "f", outputs=[(0, "float32")], global_size=0)[0])
    assert (await (await graphconv.plan(graph, runtime=runtime))())["y"].shape == (0,)


async def test_more_local_memory_than_the_device_has_is_refused(runtime):
    source = f"""kernel void f(global float *y) {{
        local float cells[{2 * runtime.device.local_mem_size}];
        cells[get_local_id(0) + (int)*y] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        *y = cells[get_local_size(0)];
    }}"""
    with pytest.raises(graphconv.DeviceError, match=r"(?s)'mine'.*(local|shared) (memory|data)"):
        await graphconv.plan(graph_of(source, name="mine"), runtime=runtime)
