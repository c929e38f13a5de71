"""The manual's samples run, and what its pages point at exists."""

import inspect
import os
import re
import subprocess
import sys

import pytest

from tests.support import samples
from tests.support.samples import MANUAL, ROOT

PAGES = [page for page in MANUAL if any(samples.samples(page))]


def run_page(page, folder):
    """In a process and a folder of its own, since samples set defaults and write files."""
    own = {"GRAPHCONV_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, "-P", samples.__file__, page],
        cwd=folder,
        env=os.environ | own,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path):
    run = run_page(page, tmp_path)
    assert run.returncode == 0, run.stderr


def test_the_readme_needs_no_running_loop():
    codes = filter(inspect.iscode, samples.samples(ROOT / "README.md"))
    assert not any(code.co_flags & inspect.CO_COROUTINE for code in codes)


def test_a_broken_sample_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    first, second = "import asyncio", "  assert await asyncio.sleep(0, False)"
    page.write_text(f"```python\n{first}\n```\n- Then:\n  ```python\n{second}\n  ```\n")
    run = run_page(page, tmp_path)
    assert run.returncode == 1
    assert 'page.md", line 6' in run.stderr
    assert run.stderr.endswith("AssertionError\n")
    assert len(PAGES) >= 3


def test_a_broken_command_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\npip install nothing\ngraphconv conv \\\n  -n two\n```\n")
    run = run_page(page, tmp_path)
    assert run.returncode == 1
    assert "must be a whole number" in run.stderr


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    missing = [
        f"{file}#{anchor}"
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text)
        if not (target := page.parent / file if file else page).exists()
        or (anchor and anchor not in anchors(target))
    ]
    scripts = re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py", text)
    assert missing + [script for script in scripts if not (ROOT / script).exists()] == []


def test_the_readme_lists_every_page():
    readme = MANUAL[0].read_text(encoding="utf-8")
    assert [page.name for page in MANUAL[1:] if f"{page.name})" not in readme] == []
