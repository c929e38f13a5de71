import numpy as np
from PIL import Image

from graphconv.onnx import load
from tests.onnx.support import assert_agrees, judge
from tests.support.examples import load_example

EXAMPLE = load_example("text_detection")


async def test_each_line_of_the_page_gets_a_box(tmp_path):
    boxes = await EXAMPLE.main(None, tmp_path / "boxes.png")
    for line in (21, 57, 76, 94, 111, 128, 180):
        assert any(left < 100 < right and top < line < low for left, top, right, low in boxes)
    assert not any(left < 300 < right and top < 150 < low for left, top, right, low in boxes)
    assert (np.asarray(Image.open(tmp_path / "boxes.png")) == (255, 0, 0)).all(2).sum() > 3000


def test_the_detector_agrees_with_onnx_runtime():
    path = EXAMPLE.detector_path()
    assert_agrees(load(path), judge(path), EXAMPLE.as_input(EXAMPLE.read_picture(None)))
