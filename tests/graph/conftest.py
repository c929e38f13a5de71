import pytest

import graphconv


@pytest.fixture(scope="package")
def runtime():
    opened = graphconv.Runtime(queues=4)
    yield opened
    opened.close()


@pytest.fixture(autouse=True)
def poisoned_tensors(monkeypatch, request):
    """Unless a test is about the shared workspace, a cell that no node writes is NaN."""
    if "shared_workspace" not in request.fixturenames:
        monkeypatch.setenv("GRAPHCONV_CHECK", "1")


@pytest.fixture
def shared_workspace(monkeypatch):
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
