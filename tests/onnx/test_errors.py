"""Each bad file or input gets one error that names its cause."""

import contextlib

import numpy as np
import onnx
import pytest

from graphconv import DeviceError, ProblemError
from graphconv.onnx import load
from tests.onnx.support import model_of, noise

ADD = "(float[n, 60] x) => (float[n, 60] y) { [plus] y = Add(x, w) }"


def adder():
    return model_of(ADD, w=noise(60))


def test_every_truncation_is_refused():
    proto = adder()
    del proto.opset_import[1]
    data = proto.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ProblemError, match="not an ONNX model, or is truncated"):
            load(data[:length])


def test_a_damaged_byte_gives_a_graph_or_an_error():
    text = """(float[1, 2, 4, 4] x) => (float[1, 4] y) <int64[2] to = {1, -1}> {
        c = Conv<strides = [1, 1], auto_pad = "SAME_UPPER">(x, w)
        k = Constant<value = float[1] {2}>()
        m = Mul(c, k)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(m)
        y = Reshape(p, to)
    }"""
    data, outcomes = model_of(text, w=noise(1, 2, 1, 1)).SerializeToString(), []
    for place in range(len(data)):
        for byte in (0, 0xFF, data[place] ^ 1):
            with contextlib.suppress(ProblemError):
                model = load(data[:place] + bytes([byte]) + data[place + 1 :])
                outcomes.append(model._graph(model._kinds([(1, 2, 4, 4)], {})))
    assert 0 < len(outcomes) < 2 * len(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no graph"),
        (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (b"<!DOCTYPE html><html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
)
def test_another_kind_of_file(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ProblemError, match=f"m.onnx.*{message}"):
        load(tmp_path / "m.onnx")


@pytest.mark.parametrize("fault", ["missing", "short", "above", "absolute", "link", "offset"])
def test_external_weights_that_cannot_be_read(fault, tmp_path):
    proto, folder, outside = adder(), tmp_path / "model", tmp_path / "outside.bin"
    (w,) = proto.graph.initializer
    folder.mkdir()
    outside.write_bytes(w.raw_data)
    (folder / "link").symlink_to(outside)
    (folder / "short").write_bytes(w.raw_data[:-4])
    (folder / "offset").write_bytes(w.raw_data)
    location = {"above": "../outside.bin", "absolute": str(outside)}.get(fault, fault)
    w.ClearField("raw_data")
    w.data_location = w.EXTERNAL
    w.external_data.add(key="location", value=location)
    w.external_data.add(key="offset", value=str(2**40 * (fault == "offset")))
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ProblemError, match=f"'w', from the external file '{location}', cannot be"):
        load(folder / "m.onnx")
    with pytest.raises(ProblemError, match="folder is not known"):
        load(proto)


def test_all_that_is_unsupported_is_listed_at_once():
    text = """(float[4] x, string[1] s) => (float[4] y) {
        [fft] a = DFT(x)
        b = local.Custom(a)
        c = local.Custom(b)
        d = Cast<to = 17>(c)
        y = Pad<mode = "mirror">(d, x)
    }"""
    with pytest.raises(ProblemError) as error:
        load(model_of(text))
    assert str(error.value).partition(": ")[2] == (
        "Cast with to=float8e4m3fn ('d'), DFT ('fft'), Pad with mode=mirror ('y'), "
        "inputs of string ('s'), local.Custom ('b' and 1 more)"
    )


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("{ y = Add(x, z) }", 20, "needs 'z', which nothing makes"),
        ("{ y = Add(x, z) z = Relu(y) }", 20, "depends on itself"),
        ("{ y = Relu(x) y = Neg(x) }", 20, "two nodes make 'y'"),
        ("{ [r] y = Relu<alpha = 1.0>(x) }", 20, "'r' .Relu. is not valid.*alpha"),
        ("{ y = Add(x, x) }", 6, "Add in opset 6"),
        ("{ y = Relu(x) }", 999, "opset 999"),
        ('{ y = local.F(x) } <domain: "local"> F(a) => (b) { b = local.F(a) }', 20, "nests over"),
    ],
)
def test_an_invalid_model(body, opset, message):
    with pytest.raises(ProblemError, match=message):
        load(model_of(f"(float[4] x) => (float[4] y) {body}", opset))


def test_weights_that_are_fewer_than_their_shape():
    proto = adder()
    proto.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(ProblemError, match="tensor 'w' cannot be read"):
        load(proto)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image": noise(1, 60)}, r"inputs \['x'\]; 'image' is not one of them; 'x' is missing"),
        ({"x": np.zeros((1, 60))}, "'x' is float64, but the model declares float32"),
        ({"x": noise(60)}, r"of rank 1, but the model declares \(n, 60\)"),
        ({"x": noise(1, 61)}, "fixes axis 1"),
    ],
)
async def test_a_wrong_input(inputs, message):
    with pytest.raises(ProblemError, match=message):
        await load(adder())(**inputs)


async def test_shapes_that_do_not_go_together_name_the_node():
    model = load(model_of(ADD.replace("60", "m"), w=noise(60)))
    with pytest.raises(ProblemError, match=r"node 'plus' \(Add of \(1, 7\) and \(60,\)\), add got"):
        await model(noise(1, 7))


async def test_an_index_out_of_range():
    text = "(int64[n] i) => (float[n, 4] y) { [look] y = Gather(table, i) }"
    model = load(model_of(text, table=noise(5, 4)))
    for call in (model, await model.plan((3,))):
        for index in (5, -6, 2**63 - 1, -(2**63)):
            with pytest.raises(ProblemError, match=f"'look', an index is out of range.*{index}"):
                await call(np.array([0, index, 1]))
        results = await call(np.array([4, -5, 1]))
        assert [*results] == ["y"]
        np.testing.assert_array_equal(results["y"], noise(5, 4)[[4, 0, 1]])
    text = "(float[n] x) => (float y) <int64 i = {7}> { [look] y = Gather(x, i) }"
    with pytest.raises(ProblemError, match=r"'look'.*out of range: 7"):
        await load(model_of(text))(noise(7))


@pytest.mark.parametrize("size", [2**19, 2**29, 2**62])
@pytest.mark.parametrize(
    "body",
    [
        "y = Expand(x, to)",
        "y = ConstantOfShape(to)",
        "y = Tile(x, to)",
        "y = Resize(x, , , to)",
        "pads = Concat<axis = 0>(to, to) y = Pad(x, pads)",
        "n = ReduceProd<keepdims = 0>(to) r = Range(one, n, one) y = Cast<to = 1>(r)",
    ],
)
async def test_a_shape_too_large_to_fit(body, size):
    text = f"(float[1, 1] x, int64[2] to) => (float[a, b] y) <int64 one = {{1}}> {{ {body} }}"
    size = min(size, 2**31) if "Prod" in body else size
    with pytest.raises((ProblemError, DeviceError), match=r"the limit of|largest allocation"):
        await load(model_of(text))(noise(1, 1), np.array([size, size]))


async def test_a_shape_that_only_the_device_knows():
    text = """(float[n] x) => (float[m] y) {
        soft = Softmax(x) to = ArgMax(soft) [fill] y = ConstantOfShape(to)
    }"""
    with pytest.raises(ProblemError, match=r"'fill'.*must be known while planning"):
        await load(model_of(text))(noise(4))
    with pytest.raises(ProblemError, match="input 'x' decide a shape"):
        await load(model_of(text))(noise(100_000))


def test_bad_options():
    for options, message in (({"dtype": "int8"}, "use 'float32'"), ({"allow": "x"}, "allow")):
        with pytest.raises(ProblemError, match=message):
            load(adder(), **options)
    with pytest.raises(ProblemError, match="pass a path, bytes"):
        load(onnx.GraphProto())
