"""The networks that training.py times. The tests train narrow and shallow ones."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation: TypeAlias = Callable[[], nn.Module] | None


def normed(
    channels: int, features: int, taps: int, stride: int = 1, groups: int = 1, *, then: Activation
) -> nn.Sequential:
    layer = nn.Conv2d(channels, features, taps, stride, taps // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return nn.Sequential(layer, nn.BatchNorm2d(features), *([then()] if then else []))


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def head(channels: int, classes: int, *last: nn.Module) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *last, nn.Linear(channels, classes)]


class Residual(nn.Module):
    """In training, each image skips the body with the odds `drop`."""

    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None, drop: float = 0) -> None:
        super().__init__()
        self.body, self.shortcut, self.drop = body, shortcut or nn.Identity(), drop

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        if self.training and self.drop:
            y = y * y.new_empty((y.shape[0], 1, 1, 1)).bernoulli_(1 - self.drop).div_(1 - self.drop)
        y += self.shortcut(x)
        return y


def resnet50(width: int = 64, depths: Sequence[int] = (3, 4, 6, 3), classes: int = 1000):
    layers, channels = [normed(3, width, 7, 2, then=relu), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            inner, stride = width << stage, 2 if stage and not block else 1
            body = nn.Sequential(
                normed(channels, inner, 1, then=relu),
                normed(inner, inner, 3, stride, then=relu),
                normed(inner, 4 * inner, 1, then=None),
            )
            # At the usual 1, bfloat16's roundings grow until the gradients are all noise.
            nn.init.constant_(body[-1][1].weight, 0.1)
            shortcut = None if block else normed(channels, 4 * inner, 1, stride, then=None)
            layers += [Residual(body, shortcut), relu()]
            channels = 4 * inner
    return nn.Sequential(*layers, *head(channels, classes))


class Excitation(nn.Sequential):
    def __init__(self, channels: int, squeezed: int) -> None:
        layers = nn.Conv2d(channels, squeezed, 1), nn.SiLU(), nn.Conv2d(squeezed, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), *layers, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


# Expansion, channels, blocks, stride and taps
MOBILENET = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3)]
MOBILENET += [(6, 96, 3, 1, 3), (6, 160, 3, 2, 3), (6, 320, 1, 1, 3)]
EFFICIENTNET = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
EFFICIENTNET += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]


def inverted_residuals(stages: Sequence[Sequence[int]], last: int, classes: int, efficient: bool):
    def then() -> nn.Module:
        return (nn.SiLU if efficient else nn.ReLU6)(inplace=True)

    layers, channels, blocks = [normed(3, 32, 3, 2, then=then)], 32, sum(s[2] for s in stages)
    for expansion, features, depth, first_stride, taps in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            inner = channels * expansion
            body = nn.Sequential(
                *([normed(channels, inner, 1, then=then)] if expansion > 1 else []),
                normed(inner, inner, taps, stride, inner, then=then),
                *([Excitation(inner, channels // 4)] if efficient else []),
                normed(inner, features, 1, then=None),
            )
            drop = efficient * 0.2 * (len(layers) - 1) / blocks
            keeps_shape = stride == 1 and channels == features
            layers.append(Residual(body, drop=drop) if keeps_shape else body)
            channels = features
    layers.append(normed(channels, last, 1, then=then))
    return nn.Sequential(*layers, *head(last, classes, nn.Dropout(0.2)))


def mobilenet_v2(stages=MOBILENET, last: int = 1280, classes: int = 1000):
    return inverted_residuals(stages, last, classes, efficient=False)


def efficientnet_b0(stages=EFFICIENTNET, last: int = 1280, classes: int = 1000):
    return inverted_residuals(stages, last, classes, efficient=True)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBody(nn.Module):
    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.pointwise = nn.Sequential(nn.LayerNorm(width, 1e-6), *layers)
        self.scale = nn.Parameter(torch.full((width, 1, 1), scale))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.pointwise(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext_tiny(
    width: int = 96, depths: Sequence[int] = (3, 3, 9, 3), classes: int = 1000, scale: float = 1e-6
):
    layers = [nn.Conv2d(3, width, 4, 4), ChannelNorm(width, 1e-6)]
    drops = iter(torch.linspace(0, 0.1, sum(depths)).tolist())
    for stage, depth in enumerate(depths):
        if stage:
            layers += [ChannelNorm(width, 1e-6), nn.Conv2d(width, 2 * width, 2, 2)]
            width *= 2
        layers += [Residual(ConvNextBody(width, scale), drop=next(drops)) for _ in range(depth)]
    return nn.Sequential(*layers, *head(width, classes, nn.LayerNorm(width, 1e-6)))


class UNet(nn.Module):
    def __init__(self, width: int = 32, levels: int = 4, classes: int = 2) -> None:
        super().__init__()

        def twice(channels: int, features: int) -> nn.Module:
            first = normed(channels, features, 3, then=relu)
            return nn.Sequential(first, normed(features, features, 3, then=relu))

        widths = [width << level for level in range(levels + 1)]
        self.down = nn.ModuleList(map(twice, [3, *widths], widths))
        self.up = nn.ModuleList(twice(3 * features, features) for features in widths[-2::-1])
        self.pool, self.last = nn.MaxPool2d(2), nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, layer in enumerate(self.down):
            skips.append(layer(self.pool(skips[-1]) if level else x))
        x = skips.pop()
        for layer in self.up:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = layer(torch.cat([skips.pop(), x], 1))
        return self.last(x)


def dcgan(width: int = 64, levels: int = 4, noise: int = 100):
    """The generator and then the discriminator. Images have 4 * 2**levels pixels a side."""
    widths = [width << level for level in range(levels)]
    generator, judge, channels = nn.Sequential(), nn.Sequential(), noise
    for level, features in enumerate(reversed(widths)):
        geometry = (4, 2, 1) if level else (4, 1, 0)
        layer = nn.ConvTranspose2d(channels, features, *geometry, bias=False)
        generator.extend([layer, nn.BatchNorm2d(features), relu()])
        channels = features
    generator.extend([nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh()])
    for channels, features in zip([3, *widths], widths, strict=False):
        judge.append(nn.Conv2d(channels, features, 4, 2, 1, bias=False))
        judge.extend([nn.BatchNorm2d(features)] * (channels > 3) + [nn.LeakyReLU(0.2, True)])
    judge.extend([nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Sigmoid(), nn.Flatten()])
    return nn.Sequential(generator, judge)


def tiny():
    """For trying the script out. It has no kink, which a rounding could take either side of."""
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.SiLU())


NETWORKS = {
    "resnet50": (resnet50, (3, 224, 224)),
    "mobilenet_v2": (mobilenet_v2, (3, 224, 224)),
    "efficientnet_b0": (efficientnet_b0, (3, 224, 224)),
    "convnext_tiny": (convnext_tiny, (3, 224, 224)),
    "unet": (UNet, (3, 128, 128)),
    "dcgan": (dcgan, (100, 1, 1)),
    "tiny": (tiny, (8, 16, 16)),
}
"""Each with the shape of one input."""
