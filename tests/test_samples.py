"""Runs the Python samples of the manual. Those of one page run in order, and share their names."""

import ast
import asyncio
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def samples(page):
    """Compiled so that a traceback gives the page's own line."""
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        source = re.sub(f"(?m)^{match[1]}", "", match[2])
        padded = "\n" * text.count("\n", 0, match.start(2)) + source
        yield compile(padded, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def run_samples(page):
    with asyncio.Runner() as runner:
        names = {"__name__": "__main__"}
        for sample in samples(page):
            if inspect.iscoroutine(outcome := eval(sample, names)):
                runner.run(outcome)


def run_page(page, folder):
    """In a process and a folder of its own, since samples set defaults and write files."""
    own = {"GRAPHCONV_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, "-P", __file__, page],  # or tests/onnx would hide the onnx package
        cwd=folder,
        env=os.environ | own,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if FENCE.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path):
    run = run_page(page, tmp_path)
    assert run.returncode == 0, run.stderr


def test_the_readme_needs_no_running_loop():
    assert not any(code.co_flags & inspect.CO_COROUTINE for code in samples(ROOT / "README.md"))


def test_a_broken_sample_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    first, second = "import asyncio", "  assert await asyncio.sleep(0, False)"
    page.write_text(f"```python\n{first}\n```\n- Then:\n  ```python\n{second}\n  ```\n")
    run = run_page(page, tmp_path)
    assert run.returncode == 1
    assert 'page.md", line 6' in run.stderr
    assert run.stderr.endswith("AssertionError\n")
    assert len(PAGES) >= 3


if __name__ == "__main__":
    run_samples(Path(sys.argv[1]))
