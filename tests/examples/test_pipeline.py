import anyio
import numpy as np
import pytest
from PIL import Image

import graphconv
from tests.support.examples import load_example, run_example

PICTURES = 30


@pytest.fixture
def photos(tmp_path):
    folder, rng = tmp_path / "photos", np.random.default_rng(0)
    folder.mkdir()
    (folder / "notes.txt").write_text("not a picture")
    for index in range(PICTURES):
        Image.fromarray(rng.integers(0, 256, (12, 16), np.uint8)).save(folder / f"{index:02}.png")
    return folder


def assert_edges(written, photos):
    for path in written:
        x = np.pad(np.asarray(Image.open(photos / path.stem), int), 1)
        edges = 4 * x[1:-1, 1:-1] - x[:-2, 1:-1] - x[2:, 1:-1] - x[1:-1, :-2] - x[1:-1, 2:]
        np.testing.assert_array_equal(Image.open(path), edges.clip(0, 255))


def test_every_picture_is_written(photos, tmp_path):
    run = run_example("pipeline", photos, tmp_path / "edges")
    assert (run.returncode, run.stderr) == (0, "")
    written = list((tmp_path / "edges").iterdir())
    assert len(written) == PICTURES
    assert_edges(written, photos)


def test_namesakes_are_kept_apart_and_other_files_are_passed_over(tmp_path):
    photos = tmp_path / "photos"
    (photos / "folder.png").mkdir(parents=True)
    for index, name in enumerate(("a.png", "a.jpg", "a.jpg.png")):
        Image.new("L", (4 + index, 4), 9).save(photos / name)
    for name in ("notes.pdf", "broken.png"):
        (photos / name).write_text("not a picture")
    run = run_example("pipeline", photos, tmp_path / "edges")
    assert run.returncode == 0
    assert run.stdout.startswith("Wrote 3 pictures")
    assert [line.split(":")[0] for line in run.stderr.splitlines()] == ["Skipped broken.png"]
    written = sorted((tmp_path / "edges").iterdir())
    assert [path.name for path in written] == ["a.jpg.png", "a.jpg.png.png", "a.png.png"]
    assert_edges(written, photos)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_stalled_stage_holds_the_reader_back_and_the_timeout_ends_it(
    loop, photos, tmp_path, monkeypatch, capsys
):
    example = load_example("pipeline")
    forward, open_image, calls, opened = graphconv.forward, Image.open, [], []
    deadlines = []

    async def stalls_after_five(*operands, **options):
        calls.append(operands)
        if len(calls) <= 5:
            return await forward(*operands, **options)
        while len(list((tmp_path / "edges").iterdir())) < 5 or len(opened) < most_read:
            await anyio.sleep(0.001)
        deadlines[0].deadline = anyio.current_time() + 0.05
        return await anyio.sleep_forever()

    def noted_deadline(seconds):
        deadlines.append(anyio.CancelScope(deadline=anyio.current_time() + seconds))
        return deadlines[0]

    most_read = 5 + example.CONVOLVERS + example.BUFFERED + 1
    with monkeypatch.context() as patch:
        patch.setattr(graphconv, "forward", stalls_after_five)
        patch.setattr(anyio, "move_on_after", noted_deadline)
        patch.setattr(Image, "open", lambda path: opened.append(path) or open_image(path))
        assert anyio.run(example.main, photos, tmp_path / "edges", 120, backend=loop) == 1
    assert "Timed out" in capsys.readouterr().out
    written = list((tmp_path / "edges").iterdir())
    assert (len(written), len(opened)) == (5, most_read)
    assert_edges(written, photos)
