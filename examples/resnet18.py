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

Layers = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""The weights and the bias of each convolution, by name."""


def fold_batch_norm(state: Mapping[str, np.ndarray]) -> Layers:
    """At inference a batch norm scales and shifts each channel, which the convolution can do."""
    layers = {"fc": (state["fc.weight"][:, :, None, None], state["fc.bias"])}
    for key, w in state.items():
        if w.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
            bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
            layers[name] = w * scale[:, None, None, None], bias
    return layers


def resnet18(layers: Layers, batch: int, dtype: str = "float32") -> graphconv.Graph:
    """From "images" of shape (batch, 3, 224, 224) to "logits" of shape (batch, 1000, 1, 1)."""
    graph = graphconv.Graph()

    def convolve(name: str, x: graphconv.GraphTensor, stride: int = 1) -> graphconv.GraphTensor:
        w, bias = (graph.constant(array.astype(dtype)) for array in layers[name])
        return graph.forward(x, w, bias, stride=stride, padding=w.shape[-1] // 2, name=name)

    x = graph.input("images", (batch, 3, 224, 224), dtype)
    x = graph.max_pool(graph.relu(convolve("conv1", x, stride=2)), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0" in layers
        shortcut = convolve(f"{block}.downsample.0", x, stride=2) if halves else x
        x = graph.relu(convolve(f"{block}.conv1", x, stride=2 if halves else 1))
        x = graph.relu(graph.add(convolve(f"{block}.conv2", x), shortcut))
    graph.output("logits", convolve("fc", graph.average_pool(x, 7)))
    return graph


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
    images = read_photograph(path)
    plan = await graphconv.plan(resnet18(fold_batch_norm(download_state()), batch=1))
    print(f"{len(plan.graph)} kernels share a workspace of {plan.workspace_bytes / 1e6:.1f} MB")
    logits = (await plan(images=images))["logits"].ravel()
    odds = np.exp(logits - logits.max())
    names = class_names()
    for index in logits.argsort()[::-1][:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", help="by default, scikit-learn's china.jpg")
    photograph = parser.parse_args().photograph
    if photograph and not Path(photograph).is_file():
        parser.error(f"{photograph} is not a file")
    asyncio.run(main(photograph))
