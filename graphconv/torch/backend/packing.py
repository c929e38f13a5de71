"""Many tensors in one array, since each array of a call is a transfer of its own."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from graphconv.graph.operations.concat import Concat
from graphconv.graph.operations.map import mapped
from graphconv.graph.operations.operation import Operation
from graphconv.graph.operations.views import reshape, sliced, transpose
from graphconv.graph.strides import Order, agree, inverse, permuted, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.torch.backend.stages import Transfer
from graphconv.torch.tensors import tensor_of

SMALL_BYTES = 64 << 10
_BUNDLE_BYTES = 16 << 20
"""Enough to fill the link, and few enough that some can cross while kernels use the others."""
_MOST_MEMBERS = 64
"""However small, each takes the host some microseconds while a kernel waits."""
_PACKET_CELLS = 16


@dataclass(frozen=True, eq=False)
class Bundle:
    """Tensors of one type, one after another, each with its axes in PyTorch's order of them."""

    flat: GraphTensor
    members: Sequence[Transfer]

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((each.kind.size for each in self.members), initial=0))

    @cached_property
    def _places(self) -> list[tuple[tuple[int, ...], int, list[int]]]:
        """Each one's shape, and its offset and strides in bytes."""
        places, size = [], self.flat.dtype.itemsize
        for (_, _, kind, *_), start in zip(self.members, self._starts, strict=False):
            dense = strides_in(kind.shape, kind.order)
            strides = kind.strides if agree(kind.shape, kind.strides, dense) else dense
            places.append((kind.shape, start * size, [stride * size for stride in strides]))
        return places

    def tensors(self, array: HostArray) -> list[Tensor]:
        """Views of `array`. Each has a storage of its own, so PyTorch sees no aliasing."""
        dtype, cells = self.flat.dtype, array.view(np.uint8)
        return [
            tensor_of(np.ndarray(shape, dtype, cells, at, by)) for shape, at, by in self._places
        ]

    def unpacking(self) -> list[Operation]:
        views: list[Operation] = []
        flat = self.flat
        if step := self.members[0].step:
            views.append(mapped(f"{flat.name}.step", step, [flat], flat.shape))
            flat = views[0].result
        for each, bounds in zip(self.members, itertools.pairwise(self._starts), strict=True):
            views.append(sliced(flat, [range(*bounds)]))
            views += restored(views[-1].result, each.kind.order, each.tensor)
        return views

    def packing(self) -> list[Operation]:
        operations: list[Operation] = []
        for tensor, _, kind, *_ in self.members:
            operations.append(transpose(tensor, kind.order))
            operations.append(reshape(operations[-1].result, (tensor.size,)))
        pieces = tuple(view.result for view in operations[1::2])
        return [*operations, Concat(self.flat.name, pieces, (self.flat,), 0)]


def restored(flat: GraphTensor, order: Order, value: GraphTensor) -> list[Operation]:
    """Views that make `value` of its cells, which lie in `order`."""
    shaped = reshape(flat, permuted(value.shape, order))
    return [shaped, transpose(shaped.result, inverse(order)).changed(outputs=(value,))]


def bundled(name: str, transfers: Iterable[Transfer], is_shared: bool) -> list[Bundle]:
    """A device that shares the host's memory uses large tensors in place, so they stay apart."""
    groups: list[list[Transfer]] = []
    filling: dict[object, tuple[list[Transfer], int]] = {}
    for each in transfers:
        size = each.tensor.nbytes
        if not each.is_shared or size > (SMALL_BYTES if is_shared else _BUNDLE_BYTES):
            groups.append([each])
            continue
        key = each.kind.dtype, each.step, size > SMALL_BYTES
        group, filled = filling.get(key, ([], _BUNDLE_BYTES))
        if filled >= _BUNDLE_BYTES or len(group) == _MOST_MEMBERS:
            groups.append(group := [])
            filled = 0
        group.append(each)
        filling[key] = group, filled + size
    bundles = []
    for index, group in enumerate(groups):
        group.sort(key=lambda each: each.kind.size % _PACKET_CELLS > 0)  # the rest stay aligned
        cells = sum(each.kind.size for each in group)
        bundles.append(Bundle(GraphTensor(f"{name}.{index}", (cells,), group[0].kind.dtype), group))
    return bundles
