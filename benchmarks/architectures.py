"""Well-known networks as PyTorch modules with random weights, and their export to ONNX."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

# With a checkout on the path, transformers would take its kernels/ for an optional package.
sys.modules.setdefault("kernels", None)


class FirstOutput(nn.Module):
    """A model of `transformers`, from one tensor to one."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x, return_dict=False)[0]


def classifier(family: str, **settings: object) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    return FirstOutput(getattr(transformers, f"{family}ForImageClassification")(config))


def whisper_encoder() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    return FirstOutput(WhisperModel(WhisperConfig(decoder_layers=1)).encoder)


def unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class UNet(nn.Module):
    """It takes odd sizes too, by padding what comes up to the size of what was skipped."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            norm = nn.GroupNorm(4, outputs)
            last = nn.Conv2d(outputs, outputs, 3, padding=1, padding_mode="reflect")
            return nn.Sequential(unit(inputs, outputs), last, norm, nn.LeakyReLU(0.1))

        self.down = nn.ModuleList(map(stage, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.join = nn.ModuleList(stage(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        size, skipped = x.shape[2:], []
        for stage in self.down:
            skipped.append(x := stage(functional.max_pool2d(x, 2)))
        for up, join, skip in zip(self.up, self.join, skipped[-2::-1], strict=True):
            x = up(x)
            x = functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = join(torch.cat([skip, x], 1))
        return functional.interpolate(self.head(x), size, mode="bilinear")


class CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.last = unit(inputs, outputs, 1), unit(3 * outputs // 2, outputs, 1)
        self.body = nn.Sequential(*(unit(outputs // 2, outputs // 2) for _ in range(2)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, worked = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, worked, worked + self.body(worked)], 1))


class Detector(nn.Module):
    """In YOLO's style, with the boxes decoded. Sizes are multiples of 16."""

    def __init__(self, classes: int = 20, bins: int = 8) -> None:
        super().__init__()
        self.bins = bins
        self.fine = nn.Sequential(
            unit(12, 16), unit(16, 32, stride=2), unit(32, 64, stride=2), CrossStage(64, 64)
        )
        self.coarse = nn.Sequential(unit(64, 128, stride=2), CrossStage(128, 128))
        self.pooled, self.merged = unit(384, 128, 1), CrossStage(192, 64)
        self.heads = nn.ModuleList(nn.Conv2d(n, 4 * bins + classes, 1) for n in (64, 128))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fine = self.fine(torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        pools = [self.coarse(fine)]
        for _ in range(2):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pools, 1))
        fine = self.merged(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        return torch.cat([self.decode(0, fine, 8), self.decode(1, coarse, 16)], 2)

    def decode(self, level: int, x: torch.Tensor, stride: int) -> torch.Tensor:
        batch, _, height, width = x.shape
        cells = self.heads[level](x).flatten(2)
        odds = cells[:, : 4 * self.bins].reshape(batch, 4, self.bins, -1).softmax(2)
        reach = (odds * torch.arange(self.bins, dtype=x.dtype)[:, None]).sum(2)
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1).to(x.dtype) + 0.5
        corners = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * stride
        return torch.cat([corners / 100, cells[:, 4 * self.bins :].sigmoid()], 1)


IMAGE = (3, 224, 224)
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet50": (lambda: classifier("ResNet"), IMAGE),
    "mobilenet_v2": (lambda: classifier("MobileNetV2", tf_padding=False), IMAGE),
    "efficientnet_b0": (
        lambda: classifier(
            "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
        ),
        IMAGE,
    ),
    "convnext_t": (lambda: classifier("ConvNext", layer_scale_init_value=0.2), IMAGE),
    "unet": (UNet, (3, 70, 90)),
    "detector": (Detector, (3, 96, 128)),
    "whisper_encoder": (whisper_encoder, (80, 3000)),
}
"""How to make each, and the shape of one sample."""


@torch.no_grad()
def random_network(name: str) -> nn.Module:
    """Its signal neither dies away nor turns chaotic, so that a wrong layer shows in the result."""
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    net, norms = make().eval(), []
    for module in net.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
            module.weight.normal_(0, module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
        elif isinstance(module, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
            module.weight.uniform_(0.4, 0.8)
            module.bias.uniform_(0.2, 0.8)
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            norms.append(module.train())
    if norms:
        net(torch.randn(2, *shape))
    return net.eval().requires_grad_(False)


def export(
    net: nn.Module, shape: tuple[int, ...], path: Path, *, dynamo: bool, opset: int | None = None
) -> Path:
    """From "x" to "y", for any batch, and for any size if it takes images."""
    free = {0: "batch", 2: "height", 3: "width"} if len(shape) == 3 else {0: "batch"}
    if dynamo:
        shapes = {"dynamic_shapes": (dict.fromkeys(free, torch.export.Dim.AUTO),)}
    else:
        shapes = {"dynamic_axes": {"x": free}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    sample = torch.zeros(1 + dynamo, *shape)  # torch.export takes a size of 1 for a fixed one
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            net, (sample,), path, dynamo=dynamo, opset_version=opset, **names, **shapes
        )
    return path
