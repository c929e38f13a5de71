"""Every use of ctypes, and of the private names of pyopencl and Python."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import pyopencl as cl

NULL_POINTER = bytes(ctypes.sizeof(ctypes.c_void_p))
"""As a kernel's argument. Only the newest pyopencl takes None."""

_SIGACTION_BYTES = 256
"""More than any system's `struct sigaction`."""

_bindings: Any = cl._cl
_kernel_lock = threading.Lock()

OPENCL_LOADER: str = _bindings.__file__
"""A library through which the functions of pyopencl's own OpenCL loader are found."""

is_held_here: Callable[[threading.RLock], bool] = type(threading.RLock())._is_owned  # type: ignore[attr-defined]


def keep_for_ever(objects: object) -> None:
    """Never destroy `objects`, not even at exit, when their destructors would wait in vain."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def environment_reader(name: str) -> Callable[[], Any]:
    """A function that gives the variable as the system holds it, text or bytes, or None.

    For a variable that is not set, `os.environ.get` raises and catches two exceptions, and three
    such look-ups would be a tenth of a small call.
    """
    environ: Any = os.environ
    if hasattr(environ, "_data") and hasattr(environ, "encodekey"):
        return partial(environ._data.get, environ.encodekey(name))
    return partial(environ.get, name)


class CompileError(Exception):
    """The message holds the compiler's log."""


def build_program(
    context: cl.Context, device: cl.Device, code: str | bytes, options: str
) -> cl.Program:
    """`Program.build` would unpickle from a cache of its own, and warn of every remark."""
    bare, built = _bindings._Program, None
    try:
        built = bare(context, code) if isinstance(code, str) else bare(context, [device], [code])
        built._build(options=options.encode(), devices=[device])
    except cl.Error as error:
        log = built.get_build_info(device, cl.program_build_info.LOG) if built else ""
        raise CompileError(f"{error}\n{log}".strip()) from error
    program = cl.Program(built)
    program._source = code  # `Kernel` looks for this, and would ask the driver for such a kernel
    return program


def make_kernel(program: cl.Program, name: str) -> cl.Kernel:
    """pyopencl keeps each kernel's Python wrapper in one database, which may be out of order."""
    with _kernel_lock:
        try:
            return cl.Kernel(program, name)
        except cl.Error:
            raise
        except Exception:
            setting, vars(cl)["_PYOPENCL_NO_CACHE"] = vars(cl)["_PYOPENCL_NO_CACHE"], True
            try:
                return cl.Kernel(program, name)
            finally:
                # If it could not even be opened, turning it on again would break every kernel.
                if hasattr(sys.modules.get("pyopencl.invoker"), "invoker_cache"):
                    vars(cl)["_PYOPENCL_NO_CACHE"] = setting


def pointer() -> Any:
    """For a C function's argument, which is then whatever `.value` was last set to."""
    return ctypes.c_void_p()


def eventless_launch(
    queue: object, kernel: cl.Kernel, global_size: Sequence[int], local_size: Sequence[int] | None
) -> tuple[object, ...]:
    """The arguments of an `eventless_launcher`, converted beforehand. `queue` is a `pointer`."""
    sizes = ctypes.c_size_t * len(global_size)
    local = None if local_size is None else ctypes.byref(sizes(*local_size))
    handle, whole = ctypes.c_void_p.from_param(kernel.int_ptr), ctypes.byref(sizes(*global_size))
    return queue, handle, len(global_size), None, whole, local, 0, None, None


@cache
def eventless_launcher(*, may_block: bool) -> Callable[..., int] | None:
    """clEnqueueNDRangeKernel itself, since pyopencl always asks for an event. None on Windows.

    It keeps the GIL unless it `may_block`, as it does once the driver's queue is full.
    """
    library = ctypes.CDLL if may_block else ctypes.PyDLL
    launcher: Callable[..., int] | None = getattr(
        library(OPENCL_LOADER), "clEnqueueNDRangeKernel", None
    )
    return launcher


def launch_error(status: int) -> cl.Error:
    record = _bindings._ErrorRecord(routine="clEnqueueNDRangeKernel", code=status, msg="")
    return cl.RuntimeError(record)


def signal_actions() -> dict[int, bytes]:
    """Each signal's `struct sigaction`, which Python's `signal` module cannot see."""
    if os.name != "posix":
        return {}
    action, actions = ctypes.create_string_buffer(_SIGACTION_BYTES), {}
    for number in map(int, signal.valid_signals()):
        if not _libc().sigaction(number, None, action):
            actions[number] = action.raw
    return actions


def set_signal_action(number: int, action: bytes) -> None:
    _libc().sigaction(number, action, None)


def handler_of(action: bytes) -> int:
    return ctypes.c_size_t.from_buffer_copy(action).value


def with_handler(action: bytes, handler: int) -> bytes:
    address = bytes(ctypes.c_size_t(handler))
    return address + action[len(address) :]


def library_at(address: int) -> str:
    """The path of the library or program that holds `address`, or "" if none does."""
    information = (ctypes.c_void_p * 4)()
    path = _libc().dladdr(ctypes.c_void_p(address), information) and information[0]
    return os.fsdecode(ctypes.string_at(path)) if path else ""


def is_in_interpreter(address: int) -> bool:
    known = ctypes.cast(ctypes.pythonapi.PyOS_setsig, ctypes.c_void_p).value or 0
    return library_at(address) == library_at(known)


def has_native_variable(name: str) -> bool:
    """`os.environ` does not see what a library sets."""
    if os.name != "posix":
        return name in os.environ
    getenv = _libc().getenv
    getenv.restype = ctypes.c_char_p
    return getenv(name.encode()) is not None


@cache
def _libc() -> Any:
    return ctypes.PyDLL(None)
