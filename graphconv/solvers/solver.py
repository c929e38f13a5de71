"""What every solver provides. docs/adding-a-solver.md walks through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum

from graphconv.kernels.common.target import Target
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution


class Algorithm(IntEnum):
    """The families, by the numbers that the command line prints."""

    GEMM = 0
    DIRECT = 1
    WINOGRAD = 3
    IMPLICIT_GEMM = 5


class Solver(ABC):
    """One algorithm. All methods are pure functions of their arguments.

    A solver sees a `Convolution` with at least one image. Slicing the batch, the workspace limit
    and the choice of GEMM kernels are not its business. Its workspace and its estimate are read
    off the graph that it emits.
    """

    name: str
    number: int
    """Fixed for ever: scripts hold it."""
    algorithm: Algorithm
    directions: tuple[str, ...] = ("forward", "backward_data", "backward_weights")
    """Of the `Convolution`, in which a transposed forward is a backward_data."""
    aliases: tuple[str, ...] = ()
    """MIOpen's names for it."""
    needs: frozenset[str] = frozenset()
    """The entries of `allow` without which it is not chosen."""
    named_only: bool = False
    """Whether it runs only when named, whatever is allowed."""
    error_bound: float = 0.0
    """The rms error over the largest value, in float32. Zero if exact on small integers."""

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        """Why it does not apply, such as "the filter is not 1x1", or None."""
        return None

    def needs_workspace(self, conv: Convolution) -> bool:
        """Whether all its graphs have temporaries, so that none need be tried without room."""
        return False

    def is_favourite(self, conv: Convolution) -> bool:
        """Whether it is likely to win. It is then estimated first, which only saves time."""
        return False

    def is_redundant(self, conv: Convolution, target: Target) -> bool:
        """Whether `implicit_gemm` runs the same GEMMs with no more work, and so always wins."""
        return False

    def most_gemms(self, conv: Convolution) -> int:
        """In one slice. The more there are, the fewer slices a batch is cut into."""
        return 1

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        """The settings of its own parameters that are estimated for every problem."""
        return ({},)

    def tuning_variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        """Every valid setting, those of `variants` included."""
        return self.variants(conv, target)

    def tf32_variants(self, conv: Convolution) -> Sequence[Variant]:
        """Further settings, for TF32 through Hopper's copy engine: see depth_last.py."""
        return ()

    def slice_images(self, conv: Convolution, target: Target) -> int:
        """The images that it likes to take at a time. It may be given fewer."""
        return conv.batch

    def takes_any_batch(self, builder: Builder) -> bool:
        """Whether, under `builder.config`, it wants the batch whole however large that is."""
        return False

    @abstractmethod
    def emit(self, builder: Builder, conv: Convolution) -> None:
        """Add nodes that write every cell of `conv.result`, through `conv.epilogue`.

        `conv` may be a slice of the batch, so honour each view's `offset` and `part`. The result
        of a sliced backward_weights has the accumulator's type.
        """
