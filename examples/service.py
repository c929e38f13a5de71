"""An HTTP service on loopback that classifies photographs, in batches. Needs the `examples` extra.

    python examples/service.py
    curl --data-binary @photograph.jpg http://127.0.0.1:8080/classify

The default model is microsoft/resnet-50 (Apache 2.0). The first start exports it, with PyTorch.
"""

import argparse
import asyncio
import io
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import platformdirs
from aiohttp import web
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import graphconv

WEIGHTS = "microsoft/resnet-50"
BATCHES = (8, 4, 2, 1)
SIZES = [(224, 224), (288, 224), (224, 288), (416, 224), (224, 416)]
"""Width and height. Few sizes and batches make few plans, so the model keeps them all."""
USUAL_SIZES = SIZES[:3]
MOST_REQUESTS, MOST_BYTES, MOST_PIXELS = 128, 16 << 20, 50_000_000


def exported_model() -> Path:
    path = platformdirs.user_cache_path("graphconv-examples", ensure_exists=True) / "resnet-50.onnx"
    if not path.exists():
        sys.modules.setdefault("kernels", None)  # transformers would import a checkout's kernels/
        import torch
        from transformers import ResNetForImageClassification

        net = ResNetForImageClassification.from_pretrained(WEIGHTS, use_kernels=False)
        unfinished = path.with_suffix(f".{os.getpid()}")
        free = {"input_names": ["images"], "dynamic_axes": {"images": {0: "n", 2: "h", 3: "w"}}}
        torch.onnx.export(net, (torch.zeros(1, 3, 224, 224),), unfinished, dynamo=False, **free)
        unfinished.replace(path)
    return path


def decode(body: bytes) -> np.ndarray:
    """In the size of the nearest proportions, with the mean and spread that the model expects."""
    image = Image.open(io.BytesIO(body))
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
    image.draft("RGB", (448, 448))  # a JPEG decodes much faster to a fraction of its size
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    size = min(SIZES, key=lambda size: abs(size[0] / size[1] - image.width / image.height))
    pixels = np.asarray(ImageOps.fit(image.convert("RGB"), size)) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C")


class Classifier:
    def __init__(self, path: Path, timeout_s: float) -> None:
        self.model, self.timeout_s = graphconv.onnx.load(path), timeout_s
        config = Path(hf_hub_download(WEIGHTS, "config.json"))
        self.labels = json.loads(config.read_bytes())["id2label"]
        self.queues = {(3, height, width): asyncio.Queue() for width, height in SIZES}
        self.counts = {"open": 0, "photographs": 0, "batches": 0}

    async def lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async with graphconv.Runtime(), asyncio.TaskGroup() as group:
            for batch in BATCHES:
                await asyncio.gather(*(self.model.plan((batch, 3, h, w)) for w, h in USUAL_SIZES))
            batchers = [group.create_task(self.batch(queue)) for queue in self.queues.values()]
            yield
            for batcher in batchers:
                batcher.cancel()

    async def batch(self, queue: asyncio.Queue) -> None:
        """What arrives while a batch runs makes the next. A size that compiles delays no other."""
        while True:
            taken = [await queue.get()]
            count = next(count for count in BATCHES if count <= 1 + queue.qsize())
            taken += [queue.get_nowait() for _ in range(count - 1)]
            if all(answer.done() for _, answer in taken):  # they have timed out
                continue
            try:
                outputs = await self.model(np.stack([pixels for pixels, _ in taken]))
                results = outputs[self.model.outputs[0]]
            except graphconv.Error as error:
                results = [error] * count
            self.counts["batches"] += 1
            for (_, answer), result in zip(taken, results, strict=True):
                if not answer.done():
                    answer.set_result(result)

    async def logits(self, body: bytes) -> np.ndarray:
        try:
            pixels = await asyncio.to_thread(decode, body)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise web.HTTPBadRequest(text=f"cannot read the photograph: {error}\n") from None
        answer = asyncio.get_running_loop().create_future()
        self.queues[pixels.shape].put_nowait((pixels, answer))
        if isinstance(result := await answer, graphconv.Error):
            raise web.HTTPInternalServerError(text=f"{result}\n")
        return result

    async def classify(self, request: web.Request) -> web.Response:
        if self.counts["open"] >= MOST_REQUESTS:
            raise web.HTTPServiceUnavailable(text="too many requests are waiting\n")
        self.counts["open"] += 1
        try:
            async with asyncio.timeout(self.timeout_s):
                logits = await self.logits(await request.read())
        except TimeoutError:
            raise web.HTTPGatewayTimeout(text=f"no answer in {self.timeout_s} s\n") from None
        finally:
            self.counts["open"] -= 1
        self.counts["photographs"] += 1
        odds, names = np.exp(logits - np.logaddexp.reduce(logits)), self.labels
        best = odds.argsort()[::-1][:5]
        return web.json_response([{"label": names[str(i)], "odds": float(odds[i])} for i in best])

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response(self.counts)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MOST_BYTES)
        app.add_routes([web.post("/classify", self.classify), web.get("/health", self.health)])
        app.cleanup_ctx.append(self.lifetime)
        return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", type=Path, help="an ImageNet classifier, for any size")
    parser.add_argument("--port", type=int, default=8080, help="0 takes any that is free")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for a request")
    arguments = parser.parse_args()
    if arguments.model and not arguments.model.is_file():
        parser.error(f"{arguments.model} is not a file")
    with socket.create_server(("127.0.0.1", arguments.port)) as listener:
        classifier = Classifier(arguments.model or exported_model(), arguments.timeout)
        # On SIGINT or SIGTERM this answers the open requests, and then ends `lifetime`.
        web.run_app(classifier.application(), sock=listener, print=lambda s: print(s, flush=True))
