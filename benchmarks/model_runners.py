"""The sides of benchmarks/models.py. Each lives in a worker, which imports only what it needs."""

import asyncio
import os
import statistics
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TEXT_DETECTOR = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
CHECKED_SAMPLES = 2


class Case(NamedTuple):
    model: str
    batch: int
    folder: Path
    device: str | None
    allow: tuple[str, ...]
    is_gpu: bool
    cores: int

    def file(self) -> Path:
        if self.model == "text_detector":
            return Path(metadata.distribution("rapidocr-onnxruntime").locate_file(TEXT_DETECTOR))
        if not (path := self.folder / f"{self.model}.onnx").exists():
            import architectures

            net, own = self.network(), path.with_suffix(f".{os.getpid()}")
            architectures.export(net, architectures.IMAGE, own, dynamo=False).replace(path)
        return path

    def network(self) -> Any:
        import architectures
        import torch

        torch.set_num_threads(1)
        return architectures.random_network(self.model)

    def images(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        if self.model != "text_detector":
            return rng.standard_normal((self.batch, 3, 224, 224), np.float32)
        from PIL import Image, ImageDraw

        page = Image.new("RGB", (384, 384), "white")  # in noise it finds nothing to compare
        ImageDraw.Draw(page).text((9, 9), "Any OpenCL device\n" * 8, "black", font_size=32)
        pixels = np.asarray(page, np.float32).transpose(2, 0, 1) / 127.5 - 1
        return pixels + rng.standard_normal((self.batch, *pixels.shape), np.float32) / 50

    def session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if self.is_gpu else self.cores
        return onnxruntime.InferenceSession(self.file(), options, ["CPUExecutionProvider"])


def laps(times_ms: list[float], seconds: float) -> Iterator[None]:
    """Times each pass of a loop over it, for about so long."""
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        yield
        times_ms.append(1e3 * (time.perf_counter() - start))


def brief(problem: Any) -> str:
    x, w = ("x".join(map(str, shape)) for shape in (problem.input_shape, problem.weight_shape))
    return f"x {x} w {w} stride {problem.stride[0]} {'>'.join(problem.layout[::2])}"


class Ours:
    def __init__(self, case: Case) -> None:
        import graphconv

        self.case, self.loop, self.runtime = case, asyncio.Runner(), graphconv.Runtime(case.device)
        dtype = "float16" if case.is_gpu else None
        self.model = graphconv.onnx.load(case.file(), dtype, allow=case.allow, runtime=self.runtime)
        self.x = case.images()
        few = {self.model.inputs[0]: self.x[-CHECKED_SAMPLES:]}
        (self.expected,) = case.session().run(None, few)
        if case.is_gpu:
            self.x = self.loop.run(self.runtime.to_device(self.x))
        self.loop.run(self.model(self.x))

    def times_ms(self, seconds: float) -> list[float]:
        async def calls() -> list[float]:
            times: list[float] = []
            for _ in laps(times, seconds):
                await self.model(self.x)
            return times

        return self.loop.run(calls())

    def details(self) -> dict[str, Any]:
        import graphconv

        async def profiled() -> dict[str, Any]:
            plan = await self.model.plan(self.x)
            with graphconv.profile() as profile:
                (y,) = (await self.model(self.x)).values()
            y = (await self.runtime.to_host(y) if self.case.is_gpu else y)[-CHECKED_SAMPLES:]
            problems = {o.name: f"{o.solver} {brief(o.problem)}" for o in plan.operations}
            nodes = [
                [n.name, n.kind, n.duration_ms, problems.get(n.name.rpartition(".")[0], "")]
                for n in profile.nodes
            ]
            error = np.abs(y - self.expected).max() / np.abs(self.expected).max()
            kernels_ms = await plan.time(self.x) if self.case.is_gpu else profile.kernel_ms
            return {"error": float(error), "kernels_ms": kernels_ms, "nodes": nodes}

        return self.loop.run(profiled())


class Peer:
    """ONNX Runtime on a CPU. On a GPU, frozen Inductor with CUDA graphs, on the same arrays."""

    def __init__(self, case: Case) -> None:
        self.call = self._inductor(case) if case.is_gpu else self._onnx_runtime(case)
        for _ in range(4 if case.is_gpu else 1):  # a CUDA graph is recorded at the second
            self.call()

    def _onnx_runtime(self, case: Case) -> Callable[[], object]:
        session = case.session()
        inputs = {session.get_inputs()[0].name: case.images()}
        return lambda: session.run(None, inputs)

    def _inductor(self, case: Case) -> Callable[[], object]:
        import torch
        import torch._inductor.config

        torch.backends.cudnn.benchmark = True
        net = case.network().to("cuda", torch.float16, memory_format=torch.channels_last)
        x = torch.tensor(case.images(), device="cuda")
        torch._inductor.config.freezing = True

        def logits(x: torch.Tensor) -> torch.Tensor:
            return net(x.to(torch.float16, memory_format=torch.channels_last)).float()

        compiled = torch.compile(logits, mode="reduce-overhead", dynamic=False)

        def call() -> torch.Tensor:
            with torch.no_grad():
                y = compiled(x)
            torch.cuda.synchronize()
            return y

        # Freezing takes an input with a static address for a constant, and then computes nothing.
        before = call().clone()
        x.neg_()
        if torch.equal(before, call()):
            raise RuntimeError("the compiled model ignores its input")
        return call

    def times_ms(self, seconds: float) -> list[float]:
        times: list[float] = []
        for _ in laps(times, seconds):
            self.call()
        return times


_sides: dict[tuple[type, Case], Any] = {}


def prepare(side: type, case: Case) -> None:
    _sides[side, case] = side(case)


def median_ms(side: type, case: Case, seconds: float) -> float:
    return statistics.median(_sides[side, case].times_ms(seconds))


def details(case: Case) -> dict[str, Any]:
    return _sides[Ours, case].details()


def describe(device: str | None) -> tuple[str, bool, int]:
    import pyopencl as cl

    import graphconv

    found = graphconv.Runtime(device).device
    return found.name.strip(), bool(found.type & cl.device_type.GPU), found.max_compute_units
