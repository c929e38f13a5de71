import logging

import pytest
import torch

# pytest gives a handler to each logger that does not propagate, and with one, PyTorch writes out
# every graph that it traces.
logging.getLogger("torch.__trace").propagate = True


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
