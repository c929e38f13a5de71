"""The service, as a process of its own on loopback, with the pretrained network."""

import asyncio
import contextlib
import io
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import aiohttp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.onnx.support import judge
from tests.support.examples import FOLDER, load_example
from tests.support.markers import long

pytestmark = pytest.mark.network

EXAMPLE = load_example("service")
CLIENTS = 64
PANORAMA = (600, 300)


def photograph(name, size):
    stream = io.BytesIO()
    Image.fromarray(load_sample_image(f"{name}.jpg")).resize(size).save(stream, "JPEG")
    return stream.getvalue()


BODIES = [
    photograph(name, size)
    for name in ("china", "flower")
    for size in ((640, 427), (300, 310), (333, 450), PANORAMA)
]


@contextlib.asynccontextmanager
async def service(*arguments):
    command = sys.executable, FOLDER / "service.py", "--port", "0", *arguments
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        address = re.search(r"http://127.0.0.1:\d+", (await process.stdout.readline()).decode())
        async with aiohttp.ClientSession(address[0]) as client:
            yield process, client
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def classify(client, body):
    async with client.post("/classify", data=body) as response:
        return await response.json() if response.ok else response.status


async def health(client):
    async with client.get("/health") as response:
        return await response.json()


async def crowd(client):
    """Every client's answer, and the health check's waits meanwhile."""
    answers = asyncio.gather(*(classify(client, BODIES[i % len(BODIES)]) for i in range(CLIENTS)))
    waits_s = []
    while not answers.done():
        start = time.perf_counter()
        await health(client)
        waits_s.append(time.perf_counter() - start)
        await asyncio.sleep(0.02)
    return await answers, waits_s


def assert_right(answers):
    session = judge(EXAMPLE.exported_model())
    config = json.loads(Path(hf_hub_download(EXAMPLE.WEIGHTS, "config.json")).read_bytes())
    for number, body in enumerate(BODIES):
        ((logits,),) = session.run(None, {"images": EXAMPLE.decode(body)[None]})
        odds = np.sort(np.exp(logits) / np.exp(logits).sum())[:-6:-1]
        for answer in answers[number :: len(BODIES)]:
            assert answer[0]["label"] == config["id2label"][str(logits.argmax())]
            assert [entry["odds"] for entry in answer] == pytest.approx(odds, rel=1e-3)
    assert "palace" in str(answers[0])


async def test_a_crowd_is_answered_in_batches_and_then_it_shuts_down():
    async with service("--timeout", "600") as (process, client):
        answers, waits_s = await crowd(client)
        assert_right(answers)
        counts = await health(client)
        assert counts["batches"] < counts["photographs"] == CLIENTS
        # The panoramas' plans were made meanwhile. No one wait took a large part of the time.
        assert max(waits_s) < 0.25 * (sum(waits_s) + 0.02 * len(waits_s))
        assert await classify(client, BODIES[0][:900]) == await classify(client, b"text") == 400
        last = asyncio.ensure_future(classify(client, photograph("flower", PANORAMA[::-1])))
        while not (await health(client))["open"] and not last.done():
            await asyncio.sleep(0)
        await asyncio.sleep(0.05)  # for its body to arrive
        process.send_signal(signal.SIGTERM)
        assert len(await last) == 5
        assert await process.wait() == 0


@long
async def test_a_slow_request_times_out_and_leaves_the_service_well():
    async with service("--timeout", "0.01") as (process, client):
        assert await classify(client, BODIES[3]) == 504
        assert (await health(client))["open"] == 0
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0


@long
async def test_its_memory_levels_off():
    async with service("--timeout", "600") as (process, client):
        resident = []
        for _ in range(8):
            assert_right((await crowd(client))[0])
            pages = Path(f"/proc/{process.pid}/statm").read_text().split()[1]
            resident.append(int(pages) * os.sysconf("SC_PAGESIZE"))
    assert max(resident[4:]) < 1.1 * max(resident[:4]), resident
