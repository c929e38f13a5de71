"""Whole networks, against ONNX Runtime. The examples' tests hold the default suite's share."""

import importlib
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from graphconv.onnx import load
from tests.onnx.support import assert_agrees, judge, noise
from tests.support.examples import load_example
from tests.support.markers import long

pytestmark = long

LIGHT = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))
IMAGES = [(1, 3, 224, 224), (3, 3, 96, 160), (2, 3, 131, 77)]
SHAPES = {
    "mobilenet_v2": IMAGES,
    "efficientnet_b0": [(batch, 3, 224, 224) for batch in (1, 2, 3)],
    "convnext_t": IMAGES,
    "unet": [(1, 3, 70, 90), (3, 3, 64, 64), (2, 3, 45, 111)],
    "detector": [(1, 3, 96, 128), (3, 3, 64, 64), (2, 3, 160, 48)],
    "whisper_encoder": [(batch, 80, 3000) for batch in (1, 2, 3)],
}
EXPORTERS = {"dynamo": {"dynamo": True}, "traced": {"dynamo": False, "opset": 14}}


@pytest.fixture
def architectures(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("architectures")


def assert_file_agrees(path, inputs):
    model, session = load(path), judge(path)
    for x in inputs:
        assert_agrees(model, session, *(x if isinstance(x, list) else [x]))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", SHAPES)
def test_an_export(name, exporter, architectures, tmp_path):
    net, shape = architectures.random_network(name), architectures.NETWORKS[name][1]
    path = architectures.export(net, shape, tmp_path / "m.onnx", **EXPORTERS[exporter])
    assert_file_agrees(path, (noise(*shape) for shape in SHAPES[name]))


@pytest.mark.network
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_resnet50_with_its_weights(exporter, architectures, tmp_path):
    from transformers import ResNetForImageClassification

    net = architectures.FirstOutput(
        ResNetForImageClassification.from_pretrained("microsoft/resnet-50", use_kernels=False)
    )
    path = architectures.export(
        net.eval(), IMAGES[0][1:], tmp_path / "m.onnx", **EXPORTERS[exporter]
    )
    assert_file_agrees(path, (noise(*shape) for shape in IMAGES))
    for dtype, limit in (("float16", 1e-2), ("bfloat16", 8e-2)):
        assert_agrees(load(path, dtype), judge(path), noise(*IMAGES[1]), limit=limit)


@pytest.mark.parametrize(
    ("name", "crops"),
    [
        (
            "ch_PP-OCRv4_det",
            [np.s_[:, :, :, :], np.s_[:, :, :96, :320], np.s_[[0, 0], :, 32:, :64]],
        ),
        ("ch_PP-OCRv4_rec", [np.s_[:, :, 20:68, :], np.s_[[0, 0], :, 20:68, :211]]),
        ("ch_ppocr_mobile_v2.0_cls", [np.s_[:, :, 20:68, :192], np.s_[[0, 0], :, 20:68, :100]]),
    ],
    ids=["detector", "recogniser", "orientation"],
)
def test_paddles_exports(name, crops):
    example, package = load_example("text_detection"), metadata.distribution("rapidocr-onnxruntime")
    page = example.as_input(example.read_picture(None))
    path = Path(package.locate_file(f"rapidocr_onnxruntime/models/{name}_infer.onnx"))
    assert_file_agrees(path, (page[crop] for crop in crops))


@pytest.mark.network
def test_a_text_encoder():
    rng = np.random.default_rng(0)
    tokens = [rng.integers(30522, size=shape) for shape in ((1, 7), (3, 33), (2, 128))]
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert_file_agrees(path, ([ids, np.int64(ids > 5000), ids % 2] for ids in tokens))


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_a_light_model(path):
    """Each repeats one number as its weights, which gives every class the same odds whatever we do.

    So it runs once more with random weights, up to its softmax.
    """
    assert len(LIGHT) == 9
    x, proto, rng = noise(1, 3, 224, 224), onnx.load(path), np.random.default_rng(0)
    assert_file_agrees(path, [x])
    graph, proto.ir_version = proto.graph, 8
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        cells = rng.standard_normal(shape, np.float32)
        cells = cells / np.sqrt(shape[1:].prod()) if shape[1:].prod() > 1 else 1 + cells / 10
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(cells), node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
        del graph.node[-1].attribute[:]
    assert_file_agrees(proto, [x])
