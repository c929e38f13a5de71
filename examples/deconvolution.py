"""Sharpens a blurred photograph by Richardson-Lucy deconvolution, and checks it against SciPy.

    python examples/deconvolution.py [PICTURE] --output sharp.png

The convolutions are graphconv's, and the two cell-by-cell steps are this program's own pyopencl
kernels. All go on this program's queue, whose order is all the synchronisation that they need.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from PIL import Image
from scipy.signal import convolve, correlate
from sklearn.datasets import load_sample_image

import graphconv

FLOOR = np.float32(1e-6)
SOURCE = """
kernel void divide(global const float *observed, global float *blurred, float least) {
    size_t i = get_global_id(0);
    blurred[i] = observed[i] / fmax(blurred[i], least);
}

kernel void multiply(global float *estimate, global const float *correction) {
    size_t i = get_global_id(0);
    estimate[i] *= correction[i];
}
"""


def camera_shake(size: int = 9) -> np.ndarray:
    """A lopsided streak, so that mixing up a convolution and its transpose would show."""
    streak = np.diag(np.linspace(1, 3, size)) + np.diag(np.linspace(1, 0, size - 1), 1)
    return (streak / streak.sum()).astype(np.float32)


async def deconvolve(
    queue: cl.CommandQueue, planes: np.ndarray, spread: np.ndarray, iterations: int
) -> np.ndarray:
    program = cl.Program(queue.context, SOURCE).build()
    divide, multiply = cl.Kernel(program, "divide"), cl.Kernel(program, "multiply")
    observed = cl_array.to_device(queue, planes[:, None])  # each colour is an image of one channel
    weights = cl_array.to_device(queue, spread[None, None])
    estimate, ratio, correction = observed.copy(), observed.copy(), observed.copy()
    cells, options = (observed.size,), {"padding": len(spread) // 2}
    async with graphconv.stream():
        for _ in range(iterations):
            await graphconv.forward(estimate, weights, out=ratio, **options)
            divide(queue, cells, None, observed.data, ratio.data, FLOOR)
            await graphconv.backward_data(ratio, weights, estimate.shape, out=correction, **options)
            multiply(queue, cells, None, estimate.data, correction.data)
    return (await graphconv.to_host(estimate))[:, 0]


def deconvolve_with_scipy(planes: np.ndarray, spread: np.ndarray, iterations: int) -> np.ndarray:
    observed, spread = planes.astype(float), spread[None].astype(float)
    estimate = observed.copy()
    for _ in range(iterations):
        ratio = observed / np.maximum(correlate(estimate, spread, "same"), FLOOR)
        estimate *= convolve(ratio, spread, "same")
    return estimate


def decibels(image: np.ndarray, original: np.ndarray) -> float:
    """The peak signal-to-noise ratio, away from the borders."""
    return float(-10 * np.log10(np.mean((image - original)[:, 16:-16, 16:-16] ** 2)))


async def main(picture: Path | None, output: Path | None, iterations: int) -> int:
    try:
        pixels = Image.open(picture).convert("RGB") if picture else load_sample_image("china.jpg")
    except OSError as error:
        sys.exit(f"cannot read {picture}: {error}")
    original, spread = np.moveaxis(np.asarray(pixels, np.float32) / 255, -1, 0), camera_shake()
    if min(original.shape[1:]) <= 32:
        sys.exit(f"{picture} is too small: it needs more than 32 pixels each way")
    blurred = np.ascontiguousarray(correlate(original, spread[None], "same").clip(0), np.float32)
    async with graphconv.Runtime() as runtime:  # only to choose a device
        context = cl.Context([runtime.device])  # on Intel's runtime, a queue does not keep it alive
    queue = cl.CommandQueue(context)

    await deconvolve(queue, blurred, spread, 1)  # compiles
    started = time.perf_counter()
    sharp = await deconvolve(queue, blurred, spread, iterations)
    ours_s = time.perf_counter() - started
    expected = deconvolve_with_scipy(blurred, spread, iterations)
    scipy_s = time.perf_counter() - started - ours_s

    error = np.abs(sharp - expected).max() / expected.max()
    print(f"{queue.device.name.strip()}: {ours_s:.2f} s. SciPy: {scipy_s:.2f} s.")
    for name, image in (("Blurred", blurred), ("Restored", sharp)):
        print(f"{name}: {decibels(image, original):.1f} dB")
    print(f"Largest difference from SciPy: {error:.1e}")
    if output:
        Image.fromarray(np.moveaxis(255 * sharp.clip(0, 1), 0, -1).astype(np.uint8)).save(output)
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "picture", nargs="?", type=Path, help="by default, scikit-learn's china.jpg"
    )
    parser.add_argument("--output", type=Path, help="where to write the restored picture")
    parser.add_argument("--iterations", type=int, default=30)
    arguments = parser.parse_args()
    sys.exit(asyncio.run(main(arguments.picture, arguments.output, arguments.iterations)))
