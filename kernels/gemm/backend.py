"""What every GEMM back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import TaskGraph


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """A back end's tuning parameters. Subclasses add fields of type int or bool."""

    backend: ClassVar[str]
    always_packs: ClassVar[bool] = False
    """Whether the back end takes workspace for a whole operand, however few its splits."""
    splits: int = 1
    """Parts of the reduction, each summed by its own work-groups. One if there are phases."""
    atomic: bool = False
    """Add the parts atomically into one float32 result, instead of storing each."""

    @property
    def leaves_parts(self) -> bool:
        """Whether another node must finish the sums."""
        return self.splits > 1


Config = TypeVar("Config", bound=GemmConfig)


class Backend(ABC, Generic[Config]):
    """Tiles and multiplies. All methods are pure functions of their arguments."""

    config_type: type[Config]

    @property
    def name(self) -> str:
        return self.config_type.backend

    @abstractmethod
    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        """Why no configuration can run `gemm`, or None."""

    @abstractmethod
    def configs(self, gemm: Gemm, target: Target) -> Iterator[Config]:
        """Valid configurations worth timing, none of them atomic."""

    @abstractmethod
    def accepts(self, gemm: Gemm, target: Target, config: Config) -> bool:
        """Whether `config`, which may come from a user or a file, is valid for `gemm`."""

    @abstractmethod
    def default_config(self, gemm: Gemm, target: Target, *, workspace: bool) -> Config | None:
        """The best guess. Without `workspace`: unsplit and with no temporaries, if that exists."""

    @abstractmethod
    def estimate_s(self, gemm: Gemm, target: Target, config: Config) -> float:
        """The time of the nodes that `emit` adds, without launches or the sum of split parts."""

    def total_s(self, gemm: Gemm, target: Target, config: Config) -> float:
        """The estimate, with the node that sums a split's parts."""
        time_s = self.estimate_s(gemm, target, config)
        if not config.leaves_parts:
            return time_s
        cell_bytes = config.splits * accumulator(gemm.dtype).itemsize
        cell_bytes += gemm.result.tensor.dtype.itemsize
        moved = gemm.groups * gemm.rows * gemm.features * cell_bytes
        return time_s + target.launch_s + memory_time_s(moved, target, 1)

    @abstractmethod
    def emit(self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: Config) -> None:
        """Add a `gemm` node called `name`, after any nodes that pack its operands.

        A split `gemm` has no epilogue, and a result of the accumulator's type. Part i
        is stored whole at `i * gemm.split_stride`, or added to the result if `config.atomic`.
        """
