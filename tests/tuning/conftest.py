import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """A record would change what other tests' calls choose."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(folder))
    return folder
