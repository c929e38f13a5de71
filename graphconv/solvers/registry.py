"""Every solver. Between equal estimates, the earlier one wins.

Numbers are never reused: 1008 is `depthwise`, 1009 is `winograd`, 1010 to 1022 are the
`winograd_wrw_*` solvers, and 1023 is `direct`.
"""

from graphconv.solvers.direct import DepthwiseSolver, DirectSolver
from graphconv.solvers.explicit_gemm import GemmCol2im, GemmIm2col
from graphconv.solvers.implicit_gemm import ImplicitGemm, ImplicitGemmTilda
from graphconv.solvers.implicit_gemm_nhwc.solver import ImplicitGemmNhwc
from graphconv.solvers.pointwise import Gemm1x1, Gemm1x1Strided, Wrw1x1
from graphconv.solvers.solver import Solver
from graphconv.solvers.winograd import Winograd
from graphconv.solvers.winograd_wrw import WINOGRAD_WRW

SOLVERS: tuple[Solver, ...] = (
    ImplicitGemm(),
    ImplicitGemmNhwc(),
    ImplicitGemmTilda(),
    Gemm1x1(),
    Gemm1x1Strided(),
    GemmCol2im(),
    GemmIm2col(),
    Wrw1x1(),
    DepthwiseSolver(),
    Winograd(),
    *WINOGRAD_WRW,
    DirectSolver(),
)


def lookup(key: str | int) -> Solver | None:
    """The solver with this name, number or MIOpen name."""
    for solver in SOLVERS:
        if key in (solver.name, solver.number, str(solver.number), *solver.aliases):
            return solver
    return None
