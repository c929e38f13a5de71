import re

from PIL import Image

from tests.support.examples import run_example


def test_the_photograph_is_restored_as_scipy_restores_it(tmp_path):
    finished = run_example(
        "deconvolution", "--iterations", "12", "--output", tmp_path / "sharp.png"
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    blurred, restored = map(float, re.findall(r"([\d.]+) dB", finished.stdout))
    assert restored > blurred + 2
    assert float(finished.stdout.split()[-1]) < 1e-4
    assert Image.open(tmp_path / "sharp.png").size == (640, 427)
