"""Finds the edges in a folder of pictures. Decoding, convolving and writing overlap.

    python examples/pipeline.py PHOTOS EDGES --timeout 60

The edges of a.jpg go to a.jpg.png. Bounded streams keep memory flat however many pictures there
are. A timeout or Ctrl-C cancels every stage, and leaves only whole files behind.
"""

import argparse
import sys
from pathlib import Path

import anyio
import numpy as np
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from PIL import Image

import graphconv

Picture = tuple[str, np.ndarray]

LAPLACIAN = np.array([[[[0, -1, 0], [-1, 4, -1], [0, -1, 0]]]], np.float32)
BUFFERED = 4
CONVOLVERS = 2  # one picture's copies hide behind another's kernel


def read_picture(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"), np.float32)


def write_picture(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


async def decode(paths: list[Path], decoded: ObjectSendStream[Picture]) -> None:
    async with decoded:
        for path in paths:
            try:
                pixels = await anyio.to_thread.run_sync(read_picture, path)
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                print(f"Skipped {path.name}: {error}", file=sys.stderr)
            else:
                await decoded.send((path.name, pixels))


async def convolve(decoded: ObjectReceiveStream[Picture], edges: ObjectSendStream[Picture]) -> None:
    async with decoded, edges:
        async for name, pixels in decoded:
            y = await graphconv.forward(pixels[None, None], LAPLACIAN, padding="same")
            await edges.send((name, y[0, 0]))


async def write(edges: ObjectReceiveStream[Picture], folder: Path, written: list[str]) -> None:
    async with edges:
        async for name, pixels in edges:
            # Cancellation waits for a thread that has started, so no file is cut short.
            await anyio.to_thread.run_sync(write_picture, folder / f"{name}.png", pixels)
            written.append(name)


async def main(source: Path, target: Path, timeout: float) -> int:
    # Some formats, such as PDF, are registered only for writing.
    formats = {ext for ext, name in Image.registered_extensions().items() if name in Image.OPEN}
    paths = sorted(p for p in source.iterdir() if p.suffix.lower() in formats and p.is_file())
    written: list[str] = []
    target.mkdir(parents=True, exist_ok=True)
    async with graphconv.Runtime():
        with anyio.move_on_after(timeout) as deadline:
            to_convolve, decoded = anyio.create_memory_object_stream[Picture](BUFFERED)
            to_write, edges = anyio.create_memory_object_stream[Picture](BUFFERED)
            async with anyio.create_task_group() as stages:
                stages.start_soon(decode, paths, to_convolve)
                with decoded, to_write:  # a stream ends when its last clone is closed
                    for _ in range(CONVOLVERS):
                        stages.start_soon(convolve, decoded.clone(), to_write.clone())
                stages.start_soon(write, edges, target, written)
    if deadline.cancelled_caught:
        print(f"Timed out after {timeout:g} s.")
        return 1
    print(f"Wrote {len(written)} pictures to {target}.")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a folder of pictures")
    parser.add_argument("target", type=Path, help="the folder to write to")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS")
    arguments = parser.parse_args()
    if not arguments.source.is_dir():
        parser.error(f"{arguments.source} is not a folder")
    sys.exit(anyio.run(main, arguments.source, arguments.target, arguments.timeout))
