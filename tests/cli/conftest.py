from typing import NamedTuple

import pytest

from graphconv.cli.main import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder and with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(tmp_path / "cache"))

    def run(line):
        status = main(line.split())
        return Ran(status, *capsys.readouterr())

    return run
