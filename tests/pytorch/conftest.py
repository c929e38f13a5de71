import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, OpenMP's threads make small operations a hundred times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def fresh_start():
    """Dynamo would carry graphs, and which sizes have varied, from test to test."""
    torch.compiler.reset()
    torch.manual_seed(0)
