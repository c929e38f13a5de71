"""A strided backward-data convolution: its device, its graph, its time per node and its error."""

import asyncio

import numpy as np

import graphconv


def expected_dx(dy: np.ndarray, w: np.ndarray, problem: graphconv.Problem) -> np.ndarray:
    """The definition, in float64: each tap adds dy times its weights to the cells that it read."""
    n, c, height, width = problem.input_shape
    rows, columns = dy.shape[2:]
    padded = np.zeros((n, c, height + 2, width + 2))
    for r, s in np.ndindex(w.shape[2:]):
        share = np.einsum("nkpq,kc->ncpq", dy, w[:, :, r, s], optimize=True)
        padded[:, :, r : r + 2 * rows : 2, s : s + 2 * columns : 2] += share
    return padded[:, :, 1:-1, 1:-1]


async def main() -> None:
    problem = graphconv.Problem(
        "backward_data", (16, 128, 56, 56), (128, 128, 3, 3), stride=2, padding=1
    )
    rng = np.random.default_rng(0)
    dy = rng.standard_normal(problem.output_shape, np.float32)
    w = rng.standard_normal(problem.weight_shape, np.float32)

    async with graphconv.Runtime() as runtime:
        print(f"Device: {runtime.device.name}\n")
        # At stride 2, dx falls into four interleaved tiles. This solver gives each a node.
        plan = await graphconv.plan(problem, solver="implicit_gemm_tilda")
        print(plan, end="\n\n")
        await plan(dy, w)  # some drivers finish compiling at the first launch
        with graphconv.profile() as profile:
            dx = await plan(dy, w)
        print(profile, end="\n\n")

    expected = expected_dx(dy.astype(np.float64), w.astype(np.float64), problem)
    error = np.sqrt(np.mean((dx - expected) ** 2)) / np.abs(expected).max()
    print(f"RMS error against float64, over the largest value: {error:.1e} (the limit is 1e-06)")
    if not error < 1e-6:
        raise SystemExit("The result is wrong.")


if __name__ == "__main__":
    asyncio.run(main())
