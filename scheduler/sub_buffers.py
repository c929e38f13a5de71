"""The sub-buffers of one workspace, released in an order that drivers survive."""

import pyopencl as cl


class SubBuffers:
    """NVIDIA's driver crashes unless overlapping sub-buffers are released newest first.

    So they are owned here and released together, never one by one as references happen to drop.
    """

    def __init__(self, parent: cl.Buffer) -> None:
        self._parent = parent
        self._by_region: dict[tuple[int, int], cl.Buffer] = {}

    def region(self, offset: int, size: int) -> cl.Buffer:
        if (offset, size) not in self._by_region:
            self._by_region[offset, size] = self._parent.get_sub_region(offset, size)
        return self._by_region[offset, size]

    def release(self) -> None:
        while self._by_region:
            _, newest = self._by_region.popitem()
            newest.release()

    __del__ = release
