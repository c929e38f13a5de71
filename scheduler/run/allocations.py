"""The allocations that the pool hands out."""

from enum import Enum, auto
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from graphconv.scheduler.device.driver import Driver
from graphconv.scheduler.device.process import keep_in_children
from graphconv.scheduler.page_lock import PageLock
from graphconv.scheduler.sub_buffers import SubBuffers

Bytes: TypeAlias = npt.NDArray[np.uint8]

_HOST_ALIGNMENT = 4096
_HUGE_PAGE_BYTES = 2 << 20


class Kind(Enum):
    DEVICE = auto()
    WORKSPACE = auto()
    """Used only through its sub-buffers: PoCL's launches on a parent slow down with their count."""
    HOST = auto()
    """Ordinary host memory. It has a buffer too where the device shares it."""
    PINNED = auto()
    """Host memory that a discrete device copies to and from at full speed."""
    LOCKED = auto()
    """As fast, but ordinary memory that the driver keeps in place: a forked child can read it."""
    CONSTANTS = auto()
    """Belongs to one executable, and is shared by its runs."""

    __hash__ = object.__hash__  # Enum's own is slow, and every run looks kinds up


Need: TypeAlias = tuple[Kind, int]


def size_class(size: int) -> int:
    """Round up by at most an eighth, so that changing shapes reuse few sizes."""
    step = max(256, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


@lru_cache(maxsize=1024)
def rounded_up(needs: tuple[Need, ...], largest: int) -> tuple[tuple[Need, ...], int]:
    """`needs` in size classes that stay within the `largest` allocation, and their sum."""
    rounded = tuple((kind, min(size_class(size), max(size, largest))) for kind, size in needs)
    return rounded, sum(size for _, size in rounded)


class Block:
    """Memory that is counted from the moment it is granted, and allocated when first used."""

    buffer: cl.Buffer
    host: Bytes
    address: int

    def __init__(self, kind: Kind, size: int) -> None:
        self.kind = kind
        self.size = size
        self.allocated = False
        self.users = 0
        self.lock: PageLock | None = None
        self.parts: dict[object, dict[str, cl.Buffer | None]] = {}
        """The tensors' buffers, for each executable that was bound to this block lately."""
        self.sub_buffers: SubBuffers | None = None
        self.was_lent = False
        """A caller held its buffer as a result, and may have left commands or views of it."""
        self.fence: cl.Event | None = None
        """Follows what a caller enqueued while it held this block as a result."""
        self.fence_queue: cl.CommandQueue | None = None
        """Kept so that the fence never outlives its queue."""

    def region(self, offset: int, size: int) -> cl.Buffer:
        if self.sub_buffers is None:
            self.sub_buffers = SubBuffers(self.buffer)
        return self.sub_buffers.region(offset, size)

    def forget_bindings(self) -> None:
        """No run may be using the block."""
        self.parts.clear()
        if self.sub_buffers is not None:
            self.sub_buffers.release()
            self.sub_buffers = None

    def is_idle(self) -> bool:
        """Whether the caller who last held the block has no command left that may use it."""
        if self.was_lent:
            fenced_off = self.fence is not None and self.fence.command_execution_status > 0
            if fenced_off or self.buffer.reference_count > 1:
                return False
            self.was_lent = False
            self.fence = self.fence_queue = None
        return True


class Allocator:
    def __init__(self, context: cl.Context, device: cl.Device, driver: Driver) -> None:
        self._context = context
        self._driver = driver
        self._map_queue = cl.CommandQueue(context, device)

    def allocate(self, block: Block) -> None:
        keep_in_children(block)
        kind, flags = block.kind, cl.mem_flags
        shared = self._driver.shares_host_memory
        if kind is Kind.PINNED and not self._driver.simulated:
            block.buffer = cl.Buffer(self._context, flags.ALLOC_HOST_PTR, block.size)
            access: Any = cl.map_flags.READ | cl.map_flags.WRITE
            block.host = cl.enqueue_map_buffer(
                self._map_queue, block.buffer, access, 0, (block.size,), np.dtype(np.uint8)
            )[0]
        elif kind is Kind.DEVICE or (kind is Kind.WORKSPACE and not shared):
            block.buffer = cl.Buffer(self._context, flags.READ_WRITE, block.size)
        else:
            # NumPy asks for huge pages, and raises where PoCL would abort.
            block.host = _aligned_bytes(block.size)
            block.address = block.host.ctypes.data
            if kind is Kind.LOCKED:
                block.lock = PageLock(self._context, block.host)
            elif shared:
                block.buffer = cl.Buffer(self._context, flags.USE_HOST_PTR, hostbuf=block.host)
        block.allocated = True


def _aligned_bytes(size: int) -> Bytes:
    alignment = _HUGE_PAGE_BYTES if size >= 8 * _HUGE_PAGE_BYTES else _HOST_ALIGNMENT
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]
