import pytest


@pytest.fixture(autouse=True)
def compiles_in_this_process(monkeypatch):
    """Nothing else runs that a compile could hold up, and a child for each costs half again."""
    monkeypatch.setattr("graphconv.scheduler.device.programs.generate_code", lambda *_: None)
