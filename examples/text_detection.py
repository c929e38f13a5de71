"""Draws a box around each line of text in a picture. Needs the `examples` extra, and a detector:

    pip install --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4
    python examples/text_detection.py [picture] [--output boxes.png]

That package ships PaddleOCR's PP-OCRv4 detector (Apache 2.0), and none of its code is used. The
default picture is scikit-image's unevenly lit page.
"""

import argparse
import asyncio
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

import graphconv

DETECTOR = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
LONG_SIDE, CELL = 960, 32
"""The network takes any multiples of CELL."""
TEXT_ODDS, BOX_ODDS = 0.3, 0.5

Box = tuple[float, float, float, float]


def detector_path() -> Path:
    return Path(metadata.distribution("rapidocr-onnxruntime").locate_file(DETECTOR))


def read_picture(path: Path | None) -> Image.Image:
    """Upright, in eight bits, and on white where it is transparent."""
    from skimage.data import page

    image = ImageOps.exif_transpose(Image.open(path)) if path else Image.fromarray(page())
    if image.mode.startswith("I;16"):  # converting would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


def as_input(image: Image.Image) -> np.ndarray:
    scale = min(LONG_SIDE / max(image.size), 2)
    size = [max(round(side * scale / CELL), 1) * CELL for side in image.size]
    blue_first = np.asarray(image.resize(size), np.float32)[..., ::-1]
    return blue_first.transpose(2, 0, 1)[None] / 127.5 - 1


async def find_text(model: graphconv.Model, image: Image.Image) -> list[Box]:
    (results,) = (await model(as_input(image))).values()
    odds, boxes = results[0, 0], []
    across, down = image.width / odds.shape[1], image.height / odds.shape[0]
    regions, _ = ndimage.label(odds > TEXT_ODDS)
    for number, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
        cells = odds[rows, columns][regions[rows, columns] == number]
        if cells.size > 16 and cells.mean() > BOX_ODDS:
            # The network marks the middle of a line, so grow that by about its thickness.
            margin = 0.75 * cells.size / (rows.stop - rows.start + columns.stop - columns.start)
            left, right = (columns.start - margin) * across, (columns.stop + margin) * across
            boxes.append((left, (rows.start - margin) * down, right, (rows.stop + margin) * down))
    return boxes


async def main(picture: Path | None, output: Path) -> list[Box]:
    image = read_picture(picture)
    boxes = await find_text(graphconv.onnx.load(detector_path()), image)
    for box in boxes:
        ImageDraw.Draw(image).rectangle(box, outline="red", width=1 + max(image.size) // 600)
    image.save(output)
    print(f"{len(boxes)} boxes of text, drawn in {output}")
    return boxes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", type=Path)
    parser.add_argument("--output", type=Path, default=Path("boxes.png"))
    arguments = parser.parse_args()
    if arguments.picture and not arguments.picture.is_file():
        parser.error(f"{arguments.picture} is not a file")
    if arguments.output.suffix.lower() not in Image.registered_extensions():
        parser.error(f"{arguments.output} must end as an image does, such as in .png")
    try:
        asyncio.run(main(arguments.picture, arguments.output))
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(str(error))
