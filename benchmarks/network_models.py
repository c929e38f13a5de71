"""The networks that network.py times, and PyTorch's twin of ResNet-18."""

import runpy
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import graphconv

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet18.py"))
BLOCKS = [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]

Layers = dict[str, tuple[np.ndarray, np.ndarray]]


def random_layer(
    rng: np.random.Generator, channels: int, features: int, taps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Weights and a bias that keep activations near 1, and so within float16."""
    w = rng.standard_normal((features, channels, taps, taps), np.float32)
    return w * (channels * taps**2) ** -0.5, rng.standard_normal(features, np.float32) / 10


def fold_batch_norm(state: dict[str, np.ndarray]) -> Layers:
    """So that PyTorch, too, runs no batch norm."""
    layers = {"fc": (state["fc.weight"][:, :, None, None], state["fc.bias"])}
    for key, w in state.items():
        if w.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
            bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
            layers[name] = w * scale[:, None, None, None], bias
    return layers


def resnet18_layers(pretrained: bool) -> Layers:
    if pretrained:
        return fold_batch_norm(EXAMPLE["download_state"]())
    rng, channels = np.random.default_rng(0), 64
    layers = {"conv1": random_layer(rng, 3, 64, 7), "fc": random_layer(rng, 512, 1000, 1)}
    for number, block in enumerate(BLOCKS):
        features = 64 << number // 2
        layers[f"{block}.conv1"] = random_layer(rng, channels, features, 3)
        layers[f"{block}.conv2"] = random_layer(rng, features, features, 3)
        if features != channels:
            layers[f"{block}.downsample.0"] = random_layer(rng, channels, features, 1)
        channels = features
    return layers


def resnet18(layers: Layers, batch: int, dtype: str) -> graphconv.Graph:
    """From "images" to "logits"."""
    graph = graphconv.Graph("ResNet-18")

    def convolve(name: str, x: graphconv.GraphTensor, stride: int = 1) -> graphconv.GraphTensor:
        w, bias = (graph.constant(array.astype(dtype)) for array in layers[name])
        return graph.forward(x, w, bias, stride=stride, padding=w.shape[-1] // 2, name=name)

    x = graph.input("images", (batch, 3, 224, 224), dtype)
    x = graph.max_pool(graph.relu(convolve("conv1", x, 2)), 3, stride=2, padding=1)
    for block in BLOCKS:
        stride = 2 if f"{block}.downsample.0" in layers else 1
        shortcut = convolve(f"{block}.downsample.0", x, stride) if stride == 2 else x
        x = graph.relu(convolve(f"{block}.conv1", x, stride))
        x = graph.relu(convolve(f"{block}.conv2", x) + shortcut)
    graph.output("logits", convolve("fc", graph.mean(x, (2, 3), keepdims=True)))
    return graph


class EagerResNet18:
    """With batch norm folded in, and the adds and ReLUs in place."""

    def __init__(self, layers: Layers, like: torch.Tensor, form: torch.memory_format) -> None:
        self.layers = {
            name: (torch.tensor(w).to(like, memory_format=form), torch.tensor(bias).to(like))
            for name, (w, bias) in layers.items()
        }

    @torch.inference_mode()
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        layers, conv = self.layers, functional.conv2d
        x = functional.max_pool2d(conv(x, *layers["conv1"], 2, 3).relu_(), 3, 2, 1)
        for block in BLOCKS:
            projection = layers.get(f"{block}.downsample.0")
            shortcut = conv(x, *projection, 2) if projection else x
            x = conv(x, *layers[f"{block}.conv1"], 2 if projection else 1, 1).relu_()
            x = conv(x, *layers[f"{block}.conv2"], 1, 1).add_(shortcut).relu_()
        w, bias = layers["fc"]
        return functional.linear(x.mean((2, 3)), w.flatten(1), bias)


def branching(blocks: int, shape: tuple[int, int, int, int], dtype: str) -> graphconv.Graph:
    """Inception blocks from "x" to "y": four branches side by side, and their concatenation."""
    graph, rng, width = graphconv.Graph(), np.random.default_rng(1), shape[1] // 4

    def convolve(x: graphconv.GraphTensor, taps: int) -> graphconv.GraphTensor:
        layer = random_layer(rng, x.shape[1], width, taps)
        w, bias = (graph.constant(array.astype(dtype)) for array in layer)
        return graph.relu(graph.forward(x, w, bias, padding=taps // 2))

    x = graph.input("x", shape, dtype)
    for _ in range(blocks):
        branches = [
            convolve(convolve(x, 1), 5),
            convolve(convolve(convolve(x, 1), 3), 3),
            convolve(convolve(x, 1), 3),
            convolve(graph.max_pool(x, 3, stride=1, padding=1), 1),
        ]
        x = graph.concat(branches, 1)
    graph.output("y", x)
    return graph
