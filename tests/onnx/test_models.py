"""What `load` does beyond single operators: shapes, functions, branches, names and types."""

import asyncio
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphconv
from graphconv.onnx import load
from graphconv.onnx.files import parse
from graphconv.onnx.patterns import with_whole_operators
from graphconv.onnx.reading import read_network
from tests.onnx.support import assert_agrees, judge, model_of, noise

RELU = "(float[n, 60] x) => (float[n, 60] y) { [first] y = Relu(x) }"
LAYER_NORM = """(float[n, 64] x) => (float[n, 64] y) <float two = {2}, float tiny = {1e-5}> {
    mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)
    raised = Add(tiny, variance)
    spread = Sqrt(raised)
    y = Div(centred, spread)
}"""
SOFTMAX = """(float[n, 64] x) => (float[n, 64] y) <int64[1] last = {-1}> {
    most = ReduceMax<axes = [-1]>(x)
    shifted = Sub(x, most)
    powers = Exp(shifted)
    total = ReduceSum(powers, last)
    y = Div(powers, total)
}"""
GELU = """(float[n] x) => (float[n] y)
    <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    scaled = Div(x, root)
    error = Erf(scaled)
    gate = Add(error, one)
    twice = Mul(gate, x)
    y = Mul(twice, half)
}"""


def test_two_lines_need_one_import_and_no_device(tmp_path):
    onnx.save(model_of(RELU), tmp_path / "m.onnx")
    code = "import sys, graphconv; assert 'onnx' not in sys.modules;"
    code += "m = graphconv.onnx.load('m.onnx'); print(m.inputs, m.outputs, m.name)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "('x',) ('y',) m.onnx\n", done.stderr


async def test_calls_share_plans_whose_nodes_have_the_files_names():
    model, x = load(model_of(RELU).SerializeToString()), noise(3, 60)
    plan, out = await model.plan(x=x.shape), np.empty_like(x)
    with graphconv.profile() as profile:
        results = await asyncio.gather(model(x), model(x=x), model(x, out={"y": out}))
    assert profile.plans == [plan]
    assert {node.name for node in profile.nodes} == {"first"}
    assert results[2]["y"] is out
    on_device = (await model(await graphconv.to_device(x)))["y"]
    for y in (*(result["y"] for result in results), await graphconv.to_host(on_device)):
        np.testing.assert_array_equal(y, np.maximum(x, 0))


async def test_arithmetic_on_shapes_launches_nothing():
    text = """(float[n, c, w] x) => (float[n, m] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {9223372036854775807}> {
        shape = Shape(x)
        batch = Gather(shape, zero)
        rest = Slice(shape, one, end)
        real = Cast<to = 1>(rest)
        product = ReduceProd(real)
        cells = Cast<to = 7>(product)
        flat = Concat<axis = 0>(batch, cells)
        rows = Reshape(x, flat)
        y = Relu(rows)
    }"""
    model = load(model_of(text))
    assert model.host_inputs == ()
    for shape in ((3, 4, 15), (1, 12, 5), (0, 2, 2)):
        assert len((await model.plan(shape)).graph) == bool(shape[0])
        x = noise(*shape)
        expected = np.maximum(x, 0).reshape(shape[0], shape[1] * shape[2])
        np.testing.assert_array_equal((await model(x))["y"], expected, strict=True)


async def test_an_input_that_decides_a_shape_belongs_to_the_key():
    text = "(float[60] x, int64[2] to) => (float[a, b] y) { r = Relu(x) y = Reshape(r, to) }"
    model, x = load(model_of(text)), noise(60)
    assert model.host_inputs == ("to",)
    for to in ([6, 10], [4, 15], [6, 10]):
        assert (await model(x, np.array(to)))["y"].shape == tuple(to)
    assert (await model(x, await graphconv.to_device(np.array([2, -1]))))["y"].shape == (2, 30)
    plan = await model.plan(x.shape, np.array([6, 10]))
    assert plan is await model.plan(x=x, to=np.array([6, 10]))
    with pytest.raises(graphconv.ProblemError, match="to is not one of them"):
        await plan(x=x, to=np.array([4, 15]))
    with pytest.raises(graphconv.ProblemError, match="values of input 'to' decide a shape"):
        await model.plan(x.shape, (2,))


def test_functions_nest_and_keep_their_attributes_and_names():
    text = """(float[n, 60] x) => (float[n, 60] y) { [outer] y = local.Twice<slope = 0.25>(x) }
    <domain: "local", opset_import: ["" : 20, "local" : 1]>
    Twice<slope>(a) => (c) { [one] b = local.Once<by = @slope>(a) [two] c = local.Once(b) }
    <domain: "local", opset_import: ["" : 20]>
    Once<by: float = 0.5>(a) => (c) { [leak] c = LeakyRelu<alpha: float = @by>(a) }"""
    names = [node.name for node in read_network(*parse(model_of(text))).body.nodes]
    assert names == ["outer/one/leak", "outer/two/leak"]
    x = noise(1, 60)
    np.testing.assert_array_equal(load(model_of(text)).blocking(x)["y"], np.maximum(x, x / 8))


def test_a_shape_chooses_a_branch():
    text = """(float[n, 60] x) => (float[n, 60] y) <int64 cells = {60}> {
        size = Size(x)
        is_one = Equal(size, cells)
        y = If(is_one) <
            then_branch = a () => (float[n, 60] z) { z = Relu(x) },
            else_branch = b () => (float[n, 60] z) { z = Neg(x) }>
    }"""
    for batch in (1, 3):
        assert_agrees(load(model_of(text)), judge(model_of(text)), noise(batch, 60), limit=0)


def test_what_edited_files_hold():
    """Nodes out of order, a dead one, equal names, weights among the inputs, and awkward ends."""
    text = """(float[60] out, float[60] w, float[60] kept)
        => (float[60] y, float[60] kept, float[60] w) {
        [out] y = Add(sum, w)
        [out] sum = Add(out, kept)
        dead = local.Unknown(y)
    }"""
    model, x, w = load(model_of(text, w=noise(60))), np.arange(60, dtype="f4"), noise(60)
    assert (model.inputs, model.outputs) == (("out", "kept"), ("y", "kept", "w"))
    for got, wanted in zip(model.blocking(x, kept=x).values(), (x + x + w, x, w), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_weights_are_read_from_the_models_folder(tmp_path):
    proto = model_of("(float[60] x) => (float[60] y) { y = Add(x, w) }", w=noise(60))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert len([*tmp_path.iterdir()]) == 2
    np.testing.assert_array_equal(load(tmp_path / "m.onnx").blocking(noise(60))["y"], 2 * noise(60))


def test_a_hubs_cache_links_the_model_and_its_weights_into_one_folder(tmp_path):
    proto = model_of("(float[60] x) => (float[60] y) { y = Add(x, w) }", w=noise(60))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save(proto, blobs / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    for number, name in enumerate(("m.onnx", "w")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    np.testing.assert_array_equal(load(snapshot / "m.onnx").blocking(noise(60))["y"], 2 * noise(60))


@pytest.mark.parametrize(
    ("text", "change", "last"),
    [
        (LAYER_NORM, ("", ""), "LayerNormalization"),
        (LAYER_NORM, ("<axes = [-1]>(x)", "<axes = [0]>(x)"), "Div"),
        (LAYER_NORM, ("<axes = [-1]>", "<axes = [-1], keepdims = 0>"), "Div"),
        (LAYER_NORM, ("{2}", "{4}"), "Div"),
        (SOFTMAX, ("", ""), "Softmax"),
        (SOFTMAX, ("y = Div(powers, total)", "z = Log(total) y = Sub(shifted, z)"), "LogSoftmax"),
        (SOFTMAX, ("{-1}", "{0}"), "Div"),
        (GELU, ("", ""), "Gelu"),
        (GELU, ("Mul(gate, x)", "Mul(gate, scaled)"), "Mul"),
        (GELU, ("1.4142135", "1.41"), "Mul"),
    ],
    ids=range(10),
)
def test_only_exact_patterns_become_one_operator(text, change, last):
    proto = model_of(text.replace(*change), 13)
    assert with_whole_operators(read_network(*parse(proto))).body.nodes[-1].operator == last
    if text is GELU and last == "Gelu":
        assert_agrees(load(proto), judge(proto), noise(60), limit=1e-6)


def test_float16_keeps_the_declared_types_and_what_it_cannot_hold():
    """The variance, the mask and the size of the result are all past its range or precision."""
    rest = """normal = Div(centred, spread)
        spare = Mul(normal, zero)
        nothing = Mul(spare, lowest)
        y = Add(normal, nothing)
        count = Size(x)
        size = Cast<to = 1>(count)"""
    text = LAYER_NORM.replace("y = Div(centred, spread)", rest).replace("y) <", "y, float size) <")
    proto = model_of(text, 13, lowest=np.float32(-3e38), zero=np.float32(0))
    model, x = load(proto, "float16"), 1000 * noise(1025, 64)
    assert_agrees(model, judge(proto), x, limit=2e-3)
