"""The exceptions that graphconv raises."""

from typing import Any


class Error(Exception):
    """The base of every graphconv error."""


class ProblemError(Error, ValueError):
    """An argument is invalid, contradicts another, or is past a documented limit."""


class SolverError(Error):
    """`solver` names no solver, or one that cannot run the problem."""


class WorkspaceError(Error):
    """The temporaries cannot fit `workspace_limit`; `required_bytes` is a limit that would."""

    def __init__(self, message: str, required_bytes: int) -> None:
        super().__init__(message)
        self.required_bytes = required_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        # Worker pools send exceptions between processes.
        return type(self), (str(self), self.required_bytes)


class DeviceError(Error):
    """There is no usable device, or a build, an allocation or a node failed."""
