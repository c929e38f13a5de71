"""Classifies a photograph with ResNet-18, run as one graph. Needs the `examples` extra.

    python examples/resnet18.py [photograph]

The weights are timm/resnet18.a1_in1k (Apache 2.0), which Ross Wightman trained on ImageNet. The
default photograph is scikit-learn's china.jpg, by danielbuechele (CC BY 2.0):
https://www.flickr.com/photos/danielbuechele/6061409035/
"""

import argparse
import asyncio
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import graphconv


def resnet18(state: Mapping[str, np.ndarray]) -> graphconv.Model:
    """From "images", in any batch and size, to "logits" and "odds"."""

    def build(graph: graphconv.Graph, images: graphconv.GraphTensor) -> None:
        def constants(layer: str, *names: str) -> list[graphconv.GraphTensor]:
            return [graph.constant(state[f"{layer}.{name}"]) for name in names]

        def convolve(name: str, x: graphconv.GraphTensor, stride: int = 1) -> graphconv.GraphTensor:
            (w,) = constants(name, "weight")
            y = graph.forward(x, w, stride=stride, padding=w.shape[-1] // 2, name=name)
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            return graph.batch_norm(
                y, *constants(norm, "running_mean", "running_var", "weight", "bias")
            )

        x = graph.max_pool(graph.relu(convolve("conv1", images, 2)), 3, stride=2, padding=1)
        for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
            stride = 2 if f"{block}.downsample.0.weight" in state else 1
            shortcut = convolve(f"{block}.downsample.0", x, stride) if stride == 2 else x
            x = graph.relu(convolve(f"{block}.conv1", x, stride))
            x = graph.relu(convolve(f"{block}.conv2", x) + shortcut)
        w, bias = constants("fc", "weight", "bias")
        logits = graph.mean(x, (2, 3)) @ graph.transpose(w) + bias
        graph.output("logits", logits)
        graph.output("odds", graph.softmax(logits, -1))

    return graphconv.Model(build, name="ResNet-18")


def download_state() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def class_names() -> dict[str, str]:
    """ImageNet's classes by number. The weights come without them, so another model lends them."""
    from huggingface_hub import hf_hub_download

    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    return json.loads(config.read_text(encoding="utf-8"))["id2label"]


def read_photograph(path: str | None) -> np.ndarray:
    """The middle square, as a batch of one, with the mean and spread that the model expects."""
    from PIL import Image, ImageOps
    from sklearn.datasets import load_sample_image

    image = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    image = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224), bleed=0.025)
    pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


async def main(path: str | None = None) -> None:
    model, names = resnet18(download_state()), class_names()
    (odds,) = (await model(read_photograph(path)))["odds"]
    for index in odds.argsort()[::-1][:5]:
        print(f"{odds[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", help="by default, scikit-learn's china.jpg")
    photograph = parser.parse_args().photograph
    if photograph and not Path(photograph).is_file():
        parser.error(f"{photograph} is not a file")
    asyncio.run(main(photograph))
