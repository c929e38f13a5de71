"""Lets float64 take the side of every kink that a float32 run took.

A rounding may take a cell across a ReLU's kink, or change a max pool's choice. The result hardly
moves, but the gradient jumps by a thousand roundings, in PyTorch as here. So a run's gradients can
only be judged by the exact ones of the same linear piece.
"""

import copy

import torch
from torch import nn
from torch.nn import functional

_KINKED = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.MaxPool2d)


class _Kink(nn.Module):
    def __init__(self, layer, sides):
        super().__init__()
        self.layer, self.sides = layer, sides


class _Noting(_Kink):
    def forward(self, x):
        layer = self.layer
        if isinstance(layer, nn.MaxPool2d):
            window = layer.kernel_size, layer.stride, layer.padding
            y, side = functional.max_pool2d(x, *window, return_indices=True)
        else:
            y = layer(x)
            side = (y > 0).byte() + (y >= 6).byte() if isinstance(layer, nn.ReLU6) else y > 0
        self.sides.append(side)
        return y


class _Following(_Kink):
    def forward(self, x):
        side = self.sides.pop(0)
        if isinstance(self.layer, nn.MaxPool2d):
            return x.flatten(2).gather(2, side.flatten(2)).view(side.shape)
        below = x * getattr(self.layer, "negative_slope", 0)
        return torch.where(side == 2, 6, torch.where(side == 1, x, below))


def noting(model, sides):
    """A copy of `model` that adds to `sides` what each of its kinks decides."""
    return _wrapped(model, _Noting, sides)


def following(model, sides):
    """A copy of `model` whose kinks take their decisions from `sides`."""
    return _wrapped(model, _Following, sides)


def _wrapped(model, kind, sides):
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, _KINKED):
                setattr(parent, name, kind(child, sides))
    return model
