"""Exit statuses, and the one line that explains each failure."""

from enum import IntEnum

from graphconv.errors import DeviceError, Error


class Status(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_ARGUMENTS = 2
    DEVICE_ERROR = 3


EXPECTED_ERRORS = (Error, OSError, MemoryError)
"""What bad input or a small machine can cause. Anything else is a bug, and gets a traceback."""


def diagnose(error: BaseException) -> tuple[Status, str]:
    if isinstance(error, MemoryError):
        return Status.DEVICE_ERROR, f"the host is out of memory. {error}".strip()
    if isinstance(error, OSError) and error.filename:
        return Status.BAD_ARGUMENTS, f"{error.filename}: {error.strerror}"
    return Status.DEVICE_ERROR if isinstance(error, DeviceError) else Status.BAD_ARGUMENTS, str(
        error
    )
