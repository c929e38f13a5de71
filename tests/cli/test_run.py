import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.onnx.support import model_of, noise

TEXT = "(float[n, m] x, float[60] b) => (float[n, m] file) { [plus] file = Add(x, b) }"


@pytest.fixture
def files(cli):
    onnx.save(model_of(TEXT), "m.onnx")
    np.save("x.npy", np.asfortranarray(noise(3, 60)).astype(">f4"))
    np.savez("both.npz", x=noise(3, 60), b=noise(60))
    np.save("double.npy", np.zeros(60))
    np.save("objects.npy", np.array([None]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    Path("crlf.npy").write_bytes(Path("x.npy").read_bytes().replace(b"\n", b"\r\n"))
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:40])


def test_files_in_and_out(cli, files):
    flags = "--output y.npz --dump-graph g.json --trace t.json --json"
    ran = cli(f"run m.onnx --input x=x.npy --input b=both.npz {flags}")
    assert (ran.status, ran.err) == (0, "")
    expected, report = noise(3, 60) + noise(60), json.loads(ran.out)
    np.testing.assert_array_equal(np.load("y.npz")["file"], expected)
    assert report["outputs"]["file"]["max"] == expected.max()
    assert not report["inputs"]["x"]["random"]
    assert report["wall_ms"] > 0
    assert [node["name"] for node in report["nodes"]] == ["plus"]
    assert all("plus" in Path(name).read_text() for name in ("g.json", "t.json"))


def test_random_inputs(cli, files):
    ran = cli("run m.onnx --shape x=3x60 --tune --allow tf32,winograd")
    assert ran.status == 0, ran.err
    rows = [line.split() for line in ran.out.splitlines()]
    assert ["random", "input", "b", "60"] in [row[:4] for row in rows]
    assert ["output", "file", "3x60", "float32"] in [row[:4] for row in rows]
    assert any(row[:1] == ["plus"] and "3x60" in row for row in rows)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "MODEL.onnx"),
        ("none.onnx", "none.onnx: No such file"),
        ("cut.onnx", "truncated"),
        ("m.onnx", "--shape x=nxm"),
        ("m.onnx --shape z=1x60", "start with one of ['x', 'b']"),
        ("m.onnx --shape x=1x-60", "whole numbers"),
        ("m.onnx --shape x=60", "rank 1"),
        ("m.onnx --shape x=1x60 --shape x=2x60", "twice"),
        ("m.onnx --shape x=99999999999x60", "the limit of"),
        ("m.onnx --shape x=1x60 --input x=x.npy", "contradicts"),
        ("m.onnx --input x=cut.npy", "cut.npy is not a whole"),
        ("m.onnx --input x=crlf.npy", "crlf.npy is not a whole"),
        ("m.onnx --input x=objects.npy", "objects.npy is not a whole"),
        ("m.onnx --input x=x.npy --input b=double.npy", "'b' is float64"),
        ("m.onnx --input x=x.npy --output y.txt", "must end in one of .npz"),
        ("m.onnx --input x=both.npz --output ./both.npz", "replace the file of input 'x'"),
        ("m.onnx --input x=x.npy --dtype int8", "use 'float32'"),
        ("m.onnx --fast", "unrecognized arguments: --fast"),
    ],
)
def test_one_line_names_a_mistake(cli, files, words, message):
    ran = cli(f"run {words}")
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert message in ran.err
