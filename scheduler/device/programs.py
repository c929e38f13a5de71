"""Builds programs away from the event loop, once each, and keeps their binaries on disk."""

import hashlib
import json
import logging
import threading
import time
from functools import lru_cache, partial

import pyopencl as cl

from graphconv.scheduler.device.compiler import BuildError, binary_of, build
from graphconv.scheduler.device.disk_cache import DiskCache
from graphconv.scheduler.device.driver import Driver, driver_of
from graphconv.scheduler.device.first_launch import generate_code, variant_of
from graphconv.scheduler.device.host import usable_cores
from graphconv.scheduler.device.limits import (
    USERS_KERNEL,
    RefusedKernelError,
    check_limits,
    limits_of,
)
from graphconv.scheduler.device.ptx import build_retargeted
from graphconv.scheduler.plan.tasks import Node, Program
from graphconv.scheduler.threads.promise import Promise
from graphconv.scheduler.threads.shared_cache import SharedCache
from graphconv.scheduler.threads.workers import Workers

logger = logging.getLogger("graphconv")

KERNEL_STORE = DiskCache("kernels", 1)
MAX_PROGRAMS = 512


class RetargetError(RefusedKernelError):
    """A program with a `ptx_target` did not compile, so one without may still."""


def compile_program(context: cl.Context, device: cl.Device, program: Program) -> cl.Program:
    if program.ptx_target:
        return build_retargeted(context, device, program)
    options = (*program.options, *driver_of(device).build_options)
    return build(context, device, program.source, options)


class Programs:
    """The programs of one device."""

    def __init__(self, context: cl.Context, device: cl.Device, driver: Driver) -> None:
        self._context = context
        self._device = device
        self._driver = driver
        self._limits = lru_cache(MAX_PROGRAMS)(partial(limits_of, device=device))
        self.workers = Workers("build", 1 if driver.simulated else min(usable_cores(), 8))
        self._cache: SharedCache[cl.Program] = SharedCache(self.workers, MAX_PROGRAMS)
        self._launchable: SharedCache[None] = SharedCache(self.workers, 8 * MAX_PROGRAMS)
        self._count_lock = threading.Lock()
        self.built = 0
        """Programs handed to the compiler as source."""

    def get(self, program: Program) -> Promise[cl.Program]:
        return self._cache.get(program, lambda: self._load(program) or self._build(program))

    def checked(self, node: Node, promise: Promise[cl.Program]) -> cl.Program:
        """Waits for `node`'s program, and sees that it allows the node's launch."""
        is_users = node.kind == USERS_KERNEL
        try:
            built = promise.result()
        except BuildError as error:
            message = f"node {node.name!r} failed to build: {error}"
            kind = RetargetError if node.program.ptx_target else RefusedKernelError
            raise (BuildError(message) if is_users else kind(message, node)) from error
        can_tell = self._driver.reports_kernel_limits and not is_users
        if can_tell and (limits := self._limits(built, node.kernel)):
            check_limits(node, limits)
        return built

    def private_bytes(self, node: Node) -> int:
        """Of a work-item, or 0 if the driver cannot tell. Waits for `node`'s program."""
        if not self._driver.reports_kernel_limits:
            return 0
        limits = self._limits(self.get(node.program).result(), node.kernel)
        return limits.private_bytes if limits else 0

    def ready_to_launch(self, node: Node) -> Promise[None]:
        """For a driver that `compiles_at_launch`, once the node's program is built."""
        return self._launchable.get(variant_of(node), lambda: generate_code(self._device, node))

    def clear(self) -> None:
        self._cache.clear()
        self._launchable.clear()
        self._limits.cache_clear()

    def _load(self, program: Program) -> cl.Program | None:
        if not self._is_stored(program):
            return None
        key = self._key(program)
        if not (binary := KERNEL_STORE.get(key)):
            return None
        try:
            return build(self._context, self._device, binary, program.options)
        except BuildError:
            KERNEL_STORE.reject(key, "the driver refuses its binary")
            return None

    def _build(self, program: Program) -> cl.Program:
        started = time.perf_counter()
        built = compile_program(self._context, self._device, program)
        logger.debug("built a program in %.2f s", time.perf_counter() - started)
        with self._count_lock:
            self.built += 1
        if self._is_stored(program):
            try:
                KERNEL_STORE.put(self._key(program), binary_of(built, self._device))
            except BuildError as error:
                logger.info("cannot keep a program on disk: %s", error)
        return built

    def _is_stored(self, program: Program) -> bool:
        """A program that is loaded from a binary need not describe its kernels' parameters."""
        return self._driver.stores_binaries and "-cl-kernel-arg-info" not in program.options

    def _key(self, program: Program) -> str:
        device = self._device
        return json.dumps(
            {
                "device": device.name,
                "driver": [device.platform.version, device.version, device.driver_version],
                "source": hashlib.sha256(program.source.encode()).hexdigest(),
                "options": program.options + self._driver.build_options,
                "ptx_target": program.ptx_target,
            }
        )
