"""Has PoCL generate a kernel's code before its first launch, in another process.

PoCL generates code at the first launch with each work-group size, under a lock that every launch
in the process needs. A child's launch leaves the code in PoCL's cache, for this one to load.
"""

import hashlib
import logging
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from graphconv.scheduler.device.compiler import option_line
from graphconv.scheduler.device.native import NULL_POINTER, OPENCL_LOADER
from graphconv.scheduler.device.pocl_cache import VARIABLE, pocl_cache
from graphconv.scheduler.plan.tasks import Node, Program

logger = logging.getLogger("graphconv")

_SCRIPT = Path(__file__).with_name("first_launch_child.py")
_SMALL_GRID = 65535
"""PoCL has other code for grids that are narrower than this."""
_PATIENCE_S = 600


class Variant(NamedTuple):
    """Launches that are equal in this share their code."""

    program: Program
    kernel: str
    sizes: tuple[object, ...]


def variant_of(node: Node) -> Variant:
    if node.local_size is None:  # PoCL then derives it from the global size
        return Variant(node.program, node.kernel, (None, node.global_size))
    is_small = max(node.global_size) < _SMALL_GRID
    return Variant(node.program, node.kernel, (node.local_size, is_small))


def generate_code(device: cl.Device, node: Node) -> None:
    """Blocks. If it cannot be done here, the first launch still does it."""
    source = node.program.source
    options = option_line(source, node.program.options)
    identity = (device.platform.version, device.name, source, options, *variant_of(node)[1:])
    # Inside PoCL's cache, so that emptying that removes these too.
    stamp = pocl_cache() / "graphconv" / hashlib.sha256(repr(identity).encode()).hexdigest()
    is_possible = sys.executable and not getattr(sys, "frozen", False) and os.name == "posix"
    if not is_possible or os.environ.get("POCL_KERNEL_CACHE") == "0" or os.path.exists(stamp):
        return
    values = [v.tobytes() if isinstance(v, np.generic) else NULL_POINTER for v in node.arguments]
    job = (OPENCL_LOADER, device.name, source, options, node.kernel, values)
    try:
        child = subprocess.run(
            [sys.executable, "-I", "-S", _SCRIPT],
            input=pickle.dumps((*job, node.global_size, node.local_size)),
            env=os.environ | {VARIABLE: str(pocl_cache())},
            capture_output=True,
            timeout=_PATIENCE_S,
            start_new_session=True,  # Ctrl-C is for the program, which may survive it
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        logger.info("kernel %r will be compiled at its first launch: %s", node.kernel, error)
        return
    if not child.stdout.startswith(b"enqueued"):
        logger.info("kernel %r will be compiled at its first launch: %s", node.kernel, child.stderr)
        return
    with suppress(OSError):
        stamp.parent.mkdir(exist_ok=True)
        stamp.touch()
