"""A norm of groups of channels that lie last, as strips.cl and bands.cl take it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphconv.kernels.common.expression import Expression
from graphconv.kernels.map.traversal import Axis, Traversal, Views, footprint, padded
from graphconv.kernels.reduce.teams import Teams
from graphconv.scheduler.plan.tasks import DType


@dataclass(frozen=True)
class Groups:
    shape: Sequence[int]
    views: Views
    run: int
    """The channels in a group."""
    channels: Axis
    pixels: Axis
    images: Sequence[Axis]

    @staticmethod
    def of(teams: Teams) -> "Groups | None":
        """None unless each row is a run of contiguous channels at every pixel."""
        *runs, pixels = teams.reduced
        groups, *images = teams.kept
        run = runs[0] if runs else groups._replace(length=1)
        is_packed = run.strides[1] == 1 and run.every(run.length).strides == groups.strides
        if len(runs) > 1 or not is_packed:
            return None
        channels = run._replace(length=run.length * groups.length)
        return Groups(teams.shape, teams.views, run.length, channels, pixels, images)

    @property
    def count(self) -> int:
        """The groups in an image."""
        return self.channels.length // self.run

    @property
    def image_count(self) -> int:
        return math.prod(axis.length for axis in self.images)

    @property
    def width(self) -> int:
        axes = [self.channels, self.pixels, *self.images]
        return self.views.width(self.channels, axes, 1, ragged=False)

    @property
    def cell_bytes(self) -> int:
        return self.views.tensors[1].tensor.dtype.itemsize

    @property
    def moved_bytes(self) -> int:
        return sum(footprint(self.shape, view) for view in self.views.tensors)

    def traversal(self, strip: int) -> Traversal:
        """Over so many channels, then the strips of that many, the images, and the pixels."""
        lane = self.channels._replace(length=strip)
        axes = [lane, *padded([self.channels.every(strip), *self.images], 2), self.pixels]
        return Traversal(self.views, axes, lane, self.width, stacked=True)


@dataclass(frozen=True)
class Norm:
    kind: str
    expressions: Mapping[str, Expression]
    """BODY and AFTER."""
    centres: bool
    """Whether it subtracts the mean."""
    sampled: int
    """The centre may come from one in so many pixels."""
    eps: float
    total: DType
