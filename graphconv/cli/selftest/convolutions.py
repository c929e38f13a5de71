"""Convolutions that between them reach every solver and GEMM back end, and a few to time.

Odd sizes leave tiles partly empty.
"""

from functools import partial

import graphconv
from graphconv.cli.selftest.bench import Bench, Check, Timing, compare
from graphconv.kernels.common.dtypes import FLOAT16
from graphconv.kernels.common.strided import gpu_style
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import has_tensor_cores, native_backends
from graphconv.kernels.gemm.gpu.search import HOPPER
from graphconv.problem.accuracy import error_limit
from graphconv.problem.reference import reference
from graphconv.selection.request import solver_named

_NHWC = "-I NHWC -f NHWC -O NHWC"
_SMALL = "-n 2 -H 7 -W 9 -p 1 -q 1"
_WIDE = f"-n 3 -c 128 -k 136 -H 13 -W 11 -p 1 -q 1 {_NHWC}"
_FLOAT64 = "float64"

_ANY_GEMM = {
    "forward": f"conv {_SMALL} -c 5 -k 19 -b 1 --activation relu -F 1",
    "data": f"convfp16 {_SMALL} -c 12 -k 8 -g 2 -u 3 -v 2 {_NHWC} -F 2",
    "weights": "convbfp16 -_ 3 -n 2 -c 4 -k 8 -! 3 -H 4 -W 5 -@ 2 -y 1 -x 2 -F 4",
    "long-sum": f"conv -n 3 -c 4 -k 8 -H 1 -W 1500 -y 1 -x 2 {_NHWC} -F 4",
    "bfloat16": f"convbfp16 {_SMALL} -c 12 -k 9 {_NHWC} -F 1",
    "int8": f"convint8 {_SMALL} -c 12 -k 9 {_NHWC} -F 1",
    _FLOAT64: f"conv {_SMALL} -c 4 -k 5 -l 2 --dtype float64 -F 1",
}
_TENSOR_CORE_GEMM = {
    "forward": f"convfp16 {_WIDE} -b 1 --activation relu -F 1",
    "data": f"convbfp16 {_WIDE} -u 2 -v 2 -F 2",
    "weights": f"convfp16 {_WIDE} -F 4",
    "int8": f"convint8 {_WIDE} -F 1",
}
_FLOAT32_GEMM = {
    "forward": f"conv {_WIDE} -b 1 -F 1",
    "data": f"conv {_WIDE} -u 2 -v 2 -F 2",
    "weights": f"conv {_WIDE} -F 4",
}
_PATCH_GEMM = {
    "forward": "convfp16 -n 3 -c 3 -k 24 -H 31 -W 32 -p 1 -q 1 -b 1 -F 1",
    "weights": f"convbfp16 -n 3 -c 16 -k 24 -H 31 -W 32 -p 1 -q 1 {_NHWC} -F 4",
}
_TF32_GEMM = {
    "tf32-forward": f"conv {_WIDE} -F 1",
    "tf32-data": f"conv {_WIDE} -F 2",
    "tf32-weights": f"conv {_WIDE} -F 4",
}
_GEMMS = {
    "mma": _TENSOR_CORE_GEMM | _TF32_GEMM,
    "wgmma": _TENSOR_CORE_GEMM,
    "wgmma_tf32": _TF32_GEMM,
    "wgmma_f32": _FLOAT32_GEMM,
    "wgmma_patch": _PATCH_GEMM,
}

_DEPTHWISE = f"{_SMALL} -c 20 -k 20 -g 20"
_GROUPS = f"-n 1 -c 36 -k 36 -g 9 -H 4 -W 6 -y 2 -x 2 {_NHWC}"
_STRIDED = f"{_SMALL} -c 3 -k 5 -u 2 -v 2"
_POINTWISE = "-n 2 -c 6 -k 5 -H 5 -W 7 -y 1 -x 1"
_SOLVERS = {
    "implicit_gemm/groups-forward": f"conv {_GROUPS} -F 1",
    "implicit_gemm/groups-weights": f"conv {_GROUPS} -F 4",
    "implicit_gemm/packed-filter": f"conv {_SMALL} -c 12 -k 70 -b 1 {_NHWC} -F 1",
    "implicit_gemm/weights-in-place": f"conv {_SMALL} -c 12 -k 70 {_NHWC} -F 4",
    "implicit_gemm_nhwc/narrow": "conv -n 1 -c 28 -k 28 -H 3 -W 7 -y 1 -x 1 -F 1",
    "implicit_gemm_nhwc/transposes": "convfp16 -n 1 -c 17 -k 18 -H 5 -W 8 -y 1 -x 2 -F 1",
    "implicit_gemm_nhwc/unfolded": f"convfp16 -n 2 -c 3 -k 16 -H 15 -W 16 -u 2 -v 2 {_NHWC} -F 1",
    "implicit_gemm_nhwc/joined-groups": f"convfp16 -n 1 -c 64 -k 64 -g 16 -H 5 -W 6 {_NHWC} -F 1",
    "implicit_gemm_tilda/data": f"conv {_STRIDED} -F 2",
    "gemm_1x1/forward": f"conv {_POINTWISE} -F 1",
    "gemm_1x1_strided/data": f"conv {_POINTWISE} -u 2 -v 2 -F 2",
    "wrw_1x1/weights": f"conv {_POINTWISE} -F 4",
    "gemm_im2col/forward": f"conv {_STRIDED} -F 1",
    "gemm_col2im/data": f"conv {_STRIDED} -F 2",
    "gemm_col2im/zeros": "conv -n 1 -c 3 -k 2 -H 4 -W 8 -y 1 -x 1 -u 2 -v 2 -F 2",
    "depthwise/forward": f"convfp16 {_DEPTHWISE} -b 1 {_NHWC} -F 1",
    "depthwise/data": f"conv {_DEPTHWISE} -u 2 -v 2 -F 2",
    "depthwise/weights": f"conv {_DEPTHWISE} {_NHWC} -F 4",
    "depthwise/weights-planes": f"conv {_DEPTHWISE} -F 4",
    "direct/forward": f"conv {_STRIDED} -F 1",
    "winograd/forward": f"conv {_SMALL} -c 3 -k 5 -b 1 -F 1",
    "winograd_wrw_f3x2/weights": f"conv -n 1 -c 9 -k 4 -H 5 -W 7 {_NHWC} -F 4",
}
_BANDS = f"convfp16 -n 2 -c 40 -k 40 -g 40 -H 17 -W 15 -y 5 -x 5 -p 2 -q 2 {_NHWC}"
_HOPPER_DEPTHWISE = {"bands": f"{_BANDS} -F 1", "diagonals": f"{_BANDS} -F 4"}

_CPU_CONFIGS = {
    "implicit_gemm/groups-forward": "backend=cpu,columns=4,depth=12,groups=9,rows=13",
    "implicit_gemm/groups-weights": "backend=cpu,columns=4,depth=12,groups=9,rows=16",
    "implicit_gemm/packed-filter": "backend=cpu,columns=64,depth=32,panels=1,rows=18",
    "implicit_gemm/weights-in-place": "backend=cpu,columns=8,depth=32,in_place=1,rows=32",
}
_TENSOR_CORE_CONFIGS = {
    "implicit_gemm_nhwc/unfolded": "pad=8,unfold=16",
    "implicit_gemm_nhwc/joined-groups": "join=16",
}
"""These two tables force kernels that only large problems get by estimate."""

_LAYER = f"-c 128 -k 128 -H 28 -W 28 -p 1 -q 1 {_NHWC}"
_LAYERS = {
    "3x3-forward": f"conv {_LAYER} -F 1",
    "3x3-data": f"conv {_LAYER} -F 2",
    "3x3-weights": f"conv {_LAYER} -F 4",
    "1x1-float16": f"convfp16 -c 512 -k 256 -H 28 -W 28 -y 1 -x 1 {_NHWC} -F 1",
    "depthwise": f"conv {_LAYER} -g 128 -F 1",
}
"""From the middle of ResNet-50, and one as MobileNet has them."""
_LEAST_MS = 1e-4
"""No launch is this short. Mesa 22 gives its events made-up times, a nanosecond apart."""


def convolution_checks(target: Target) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    for backend in [target.backend] if target.backend else native_backends(target):
        for name, line in _GEMMS.get(backend, _ANY_GEMM).items():
            if name != _FLOAT64 or target.device.has_float64:
                allow = ("tf32",) if name in _TF32_GEMM else ()
                check = partial(_check, line, "implicit_gemm", backend=backend, allow=allow)
                checks[f"gemm/{backend}/{name}"] = check
    configs = {} if gpu_style(target) else _CPU_CONFIGS
    if has_tensor_cores(FLOAT16, target):
        configs = _TENSOR_CORE_CONFIGS
    for name, line in _SOLVERS.items():
        solver = name.partition("/")[0]
        if solver != "direct" or not gpu_style(target):
            exact = name in configs and graphconv.Solution(solver, 0, configs[name], 0, 0.0)
            checks[f"solver/{name}"] = partial(_check, line, exact or solver)
    if has_tensor_cores(FLOAT16, target) and target.device.compute_capability == HOPPER:
        on_tensor_cores = graphconv.Solution("depthwise", 0, "mma=1", 0, 0.0)
        for name, line in _HOPPER_DEPTHWISE.items():
            checks[f"solver/depthwise/{name}"] = partial(_check, line, on_tensor_cores)
    return checks


def timed_checks(target: Target) -> dict[str, Check]:
    batch = 4 if not gpu_style(target) else 32 if target.flops > 1e12 else 1
    return {
        f"speed/{name}": partial(_check, f"{line} -n {batch}", None, is_timed=True)
        for name, line in _LAYERS.items()
    }


async def _check(
    line: str,
    solver: str | graphconv.Solution | None,
    bench: Bench,
    *,
    backend: str | None = None,
    allow: tuple[str, ...] = (),
    is_timed: bool = False,
) -> Timing | None:
    (problem,) = graphconv.Problem.from_command(f"graphconv {line}")
    plan = await bench.plan(problem, solver=solver, allow=allow, runtime=bench.runtime(backend))
    operands = [bench.integers(*typed) for typed in problem.operands.values()]
    bound = solver_named(plan.solver).error_bound
    limit = error_limit(problem.dtype, solver_bound=bound) if bound else 0.0
    compare(problem.result[0], await plan(*operands), reference(problem, *operands), limit)
    if not is_timed:
        return None
    time_ms = await plan.time(*operands, repeats=5)
    if time_ms < _LEAST_MS:
        return None
    return Timing(str(plan.solver), time_ms, problem.flops / time_ms / 1e6)
