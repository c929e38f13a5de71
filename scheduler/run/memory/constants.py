"""Constants on the device, each held once however many plans use it."""

import threading
import weakref
from typing import TYPE_CHECKING

import pyopencl as cl

from graphconv.scheduler.device.forks import keep_in_children
from graphconv.scheduler.plan.tasks import DeviceData
from graphconv.scheduler.run.memory.allocations import Allocator, Bytes

if TYPE_CHECKING:
    from graphconv.scheduler.run.work import Work


class Constant(DeviceData):
    """Its content is in `buffer`, in `spare` on the host, or in both."""

    def __init__(self, size: int, spare: bytes | Bytes | None, buffer: cl.Buffer | None) -> None:
        keep_in_children(self)
        self.size = size
        self.spare = spare
        self.buffer = buffer
        self.is_counted = buffer is not None
        """Whether it has room under the limit, which it gets before it is uploaded."""


class Constants:
    """Those of one device. Each lasts as long as a plan refers to it."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._lock = threading.Lock()
        self._by_id: weakref.WeakValueDictionary[int, Constant] = weakref.WeakValueDictionary()
        self.evictions = 0

    def of(self, data: bytes | DeviceData) -> Constant:
        """Graphs give equal contents the same object, so nothing is hashed here."""
        if isinstance(data, Constant):
            return data
        assert isinstance(data, bytes)
        with self._lock:
            return self._by_id.setdefault(id(data), Constant(len(data), data, None))

    def adopt(self, buffer: cl.Buffer) -> Constant:
        """Take over a buffer that nothing will write again. The host keeps no copy."""
        constant = Constant(buffer.size, None, buffer)
        with self._lock:
            self._by_id[id(constant)] = constant
        return constant

    def counted(self) -> list[Constant]:
        alive = (reference() for reference in self._by_id.valuerefs())
        return [constant for constant in alive if constant is not None and constant.is_counted]

    def holds(self, work: "Work") -> bool:
        """Whether all of its constants are known to be on the device."""
        return not work.constants or work.uploaded_at == self.evictions

    def upload(self, work: "Work") -> None:
        if not self.holds(work):
            for constant in work.constants:
                if constant.buffer is None:
                    assert constant.spare is not None
                    constant.buffer = self._allocator.upload(constant.spare)
            work.uploaded_at = self.evictions

    def evict(self, constant: Constant, *, for_good: bool = False) -> None:
        """No run may be using it."""
        if constant.spare is None and constant.buffer is not None and not for_good:
            constant.spare = self._allocator.download(constant.buffer)
        self.evictions += 1
        constant.buffer, constant.is_counted = None, False
