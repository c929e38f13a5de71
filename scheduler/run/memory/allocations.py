"""The memory that the pool hands out, and how each kind is obtained from the driver."""

import weakref
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.driver import Driver
from graphconv.scheduler.device.forks import keep_in_children
from graphconv.scheduler.run.memory.host_copy import HostArray, LastingMemory

Bytes: TypeAlias = npt.NDArray[np.uint8]

REFERENCE_COUNT = cl.mem_info.REFERENCE_COUNT
_HOST_ALIGNMENT = 4096
_HUGE_PAGE_BYTES = 2 << 20


class Kind(Enum):
    DEVICE = auto()
    WORKSPACE = auto()
    """Used through its sub-buffers. Runs on one in-order queue share it without waiting."""
    HOST = auto()
    """Ordinary host memory. It has a buffer too where the device shares it."""
    PINNED = auto()
    """Host memory that a discrete device copies to and from at full speed."""

    __hash__ = object.__hash__  # Enum's own is slow, and every run looks kinds up


Need: TypeAlias = tuple[Kind, int]


def size_class(size: int, largest: int) -> int:
    """Round up by at most an eighth, so that changing shapes reuse few sizes."""
    step = max(256, 1 << max(size.bit_length() - 4, 0))
    return min(-(-size // step) * step, max(size, largest))


class Lease:
    """A run's hold on its memory. Setting `is_over` returns all of it, in one step."""

    queue: object = None
    began = 0.0
    is_over = True
    """Also before its run is on a queue."""
    hands_on = False
    """Whether later kernels on `queue` may write its results as soon as the caller drops them."""


class Allocation:
    """Memory that counts from the moment it is leased, and is obtained when first used."""

    lease: Lease
    host: Bytes
    address: int
    views: "SubBuffers"

    def __init__(self, kind: Kind, size: int) -> None:
        self.kind = kind
        self.size = size
        self.buffer: Any = None
        self.host_loan: weakref.ref[LastingMemory] | None = None
        """Dies when the caller has dropped the host result that it got, and every view of that."""
        self.has_device_loan = False
        """Whether a caller got a handle of `buffer`, which its reference count then shows."""
        self.is_reusable = False
        """False until it is obtained, and once it must go back to the driver."""

    def is_idle(self) -> bool:
        if not (self.lease.is_over and self.is_reusable):
            return False
        if self.has_device_loan:
            return bool(self.buffer.get_info(REFERENCE_COUNT) == 1)
        return self.host_loan is None or self.host_loan() is None


class SubBuffers:
    """NVIDIA's driver crashes unless overlapping sub-buffers are released newest first.

    So they are owned here and released together, never one by one as references happen to drop.
    """

    def __init__(self, parent: cl.Buffer) -> None:
        self._parent = parent
        self.token = object()
        """Stands for these buffers without keeping them alive."""
        self._by_region: dict[tuple[int, int], cl.Buffer] = {}

    def __len__(self) -> int:
        return len(self._by_region)

    def region(self, offset: int, size: int) -> cl.Buffer:
        if (offset, size) not in self._by_region:
            self._by_region[offset, size] = self._parent.get_sub_region(offset, size)
        return self._by_region[offset, size]

    def __del__(self) -> None:
        while self._by_region:
            self._by_region.popitem()[1].release()


class PinnedMemory(LastingMemory):
    """The base of an array from `Allocator.empty_pinned`."""

    context: cl.Context
    queue: cl.CommandQueue

    def __del__(self) -> None:
        """Dropping the mapping enqueues its unmapping, which frees nothing until it is flushed."""
        self.memory = None
        self.queue.flush()


class Allocator:
    def __init__(self, context: cl.Context, device: cl.Device, driver: Driver) -> None:
        self._context = context
        self._driver = driver
        self._queue = cl.CommandQueue(context, device)

    def allocate(self, allocation: Allocation) -> None:
        keep_in_children(allocation)
        kind, size, flags = allocation.kind, allocation.size, cl.mem_flags
        shared = self._driver.shares_host_memory
        if kind is Kind.PINNED and not self._driver.simulated:
            allocation.host = self._pinned_bytes(size)
        elif kind is Kind.DEVICE or (kind is Kind.WORKSPACE and not shared):
            allocation.buffer = self.buffer(size)
        else:
            # NumPy asks for huge pages.
            allocation.host = _aligned_bytes(size)
            allocation.address = allocation.host.ctypes.data
            if shared:
                buffer = cl.Buffer(self._context, flags.USE_HOST_PTR, hostbuf=allocation.host)
                allocation.buffer = buffer
        if kind is Kind.WORKSPACE:
            allocation.views = self.views(allocation.buffer)
        allocation.is_reusable = True

    def buffer(self, size: int) -> cl.Buffer:
        # Without the flag, PoCL allocates at the first launch, and aborts if it cannot.
        eager = cl.mem_flags.ALLOC_HOST_PTR if self._driver.shares_host_memory else 0
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | eager, size)

    def views(self, parent: cl.Buffer) -> SubBuffers:
        """NVIDIA gives a sub-buffer memory of its own unless its parent is resident."""
        if not (self._driver.shares_host_memory or self._driver.simulated):
            undefined: Any = cl.mem_migration_flags.CONTENT_UNDEFINED
            cl.enqueue_migrate_mem_objects(self._queue, [parent], undefined).wait()
        return SubBuffers(parent)

    def upload(self, data: bytes | Bytes) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def download(self, buffer: cl.Buffer) -> Bytes:
        content = np.empty(buffer.size, np.uint8)
        cl.enqueue_copy(self._queue, content, buffer)
        return content

    def empty_pinned(self, size: int) -> HostArray:
        """`size` bytes that belong to the caller, and count towards no limit."""
        try:
            if self._driver.shares_host_memory or self._driver.simulated or not size:
                return _aligned_bytes(size)
            mapped = self._pinned_bytes(size)
        except (cl.Error, MemoryError) as error:
            raise DeviceError(f"allocating {size:,} pinned bytes failed: {error}") from error
        memory = PinnedMemory(mapped, mapped.ctypes.data, size)
        memory.context, memory.queue = self._context, self._queue
        keep_in_children(memory)
        return np.asarray(memory)

    def flush(self) -> None:
        """Pinned memory is freed only once its unmapping has been submitted."""
        self._queue.flush()

    def _pinned_bytes(self, size: int) -> Bytes:
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Bytes = cl.enqueue_map_buffer(
            self._queue, buffer, access, 0, (size,), np.dtype(np.uint8)
        )[0]
        return mapped


def _aligned_bytes(size: int) -> Bytes:
    alignment = _HUGE_PAGE_BYTES if size >= 8 * _HUGE_PAGE_BYTES else _HOST_ALIGNMENT
    raw = np.empty(size + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]
