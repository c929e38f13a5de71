"""Profiles, dumps and debug reports speak in the file's own names."""

import html
import json
import re
from xml.etree import ElementTree

import numpy as np

import graphconv
from graphconv.onnx import load
from tests.onnx.support import model_of, noise
from tests.scheduler.graphs import HOSTILE, HOSTILE_SHOWN

GATED = """(float[4, 60] x) => (float[4, 60] y) {
    [scale] scaled = Mul(x, w)
    [gate] gated = HardSigmoid(scaled)
    [rows] y = Softmax(gated)
}"""


async def test_a_node_is_one_layer_and_a_reference_goes_by_the_names_of_values():
    x, w = noise(4, 60), noise(60)
    plan = await load(model_of(GATED, w=w)).plan(x.shape)
    with graphconv.profile() as profile:
        await plan(x)
    (layer,) = (layer for layer in profile.layers if layer.geometry)
    assert (layer.name, layer.fused) == ("rows", ("scale", "gate"))
    report = await plan.debug(x)
    known = {"gated": np.clip(0.2 * x * w + 0.5, 0, 1), "scaled": x * w, "w": w}
    assert list(report.compare(known).errors) == ["w", "scaled", "gated"]
    assert report.compare(known).first is None
    assert report.compare(known | {"gated": x}).first == "gated"


def test_the_class_of_a_declared_input_can_be_imported():
    declared = load(model_of(GATED, w=noise(60))).declared["x"]
    assert declared == graphconv.onnx.Declared(np.dtype("float32"), (4, 60))


async def test_hostile_names_stay_text_in_every_format(tmp_path):
    name, shown = HOSTILE.replace("\0\ud800", ""), HOSTILE_SHOWN.replace("\\x00\\ud800", "")
    proto = model_of(GATED, w=np.full(60, np.nan, np.float32))
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = f"w{name}"
    for node in proto.graph.node:
        node.name += name
    plan, x = await load(proto, name=name).plan((4, 60)), noise(4, 60)
    with graphconv.profile() as profile:
        await plan(x)
    report = await plan.debug(x)
    assert report.first_bad.tensor == f"w{name}"
    for each in (plan, profile, report):
        for suffix in ("json", "txt", "html"):
            each.dump(tmp_path / f"dump.{suffix}")
        record, text, page = (
            (tmp_path / f"dump.{suffix}").read_text("utf-8") for suffix in ("json", "txt", "html")
        )
        assert json.dumps(f"rows{name}") in json.dumps(json.loads(record))
        assert f"rows{shown}" in text
        assert text.replace("\n", "").isprintable()
        assert page.count("<script") == 1
        assert f"rows{shown}" in "".join(ElementTree.fromstring(each._repr_html_()).itertext())
    assert str(report.compare({f"w{name}": x})).replace("\n", "").isprintable()
    plan.dump(tmp_path / "plan.dot")  # test_pictures.py has Graphviz draw such labels
    labels = re.findall(r'label="((?:[^"\\]|\\.)*)"', (tmp_path / "plan.dot").read_text("utf-8"))
    lines = (line for label in labels for line in re.findall(r"((?:[^\\]|\\[^n])+)(?:\\n)?", label))
    assert f"rows{shown}" in [html.unescape(re.sub(r"\\(.)", r"\1", line)) for line in lines]
