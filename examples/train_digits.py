"""Trains a small CNN on scikit-learn's handwritten digits, with graphconv's convolutions.

python examples/train_digits.py                  # alone
python examples/train_digits.py --processes 2    # with DistributedDataParallel

The data is E. Alpaydin's, from the UCI repository's Optical Recognition of Handwritten Digits.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import graphconv.torch

BATCH = 64
TRAINING_IMAGES = 22 * BATCH  # the other 389 are held out


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)
    return images.unsqueeze(1) / 8 - 1, torch.tensor(data.target)


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding="same"),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, epochs: int, rank: int = 0, processes: int = 1) -> Iterator[float]:
    """Yields each step's loss. The processes share every batch."""
    torch.set_num_threads(1)  # its idle threads would spin on the cores that the kernels need
    images, labels = digits()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    shuffler = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(TRAINING_IMAGES, generator=shuffler).split(BATCH):
            mine = batch[rank::processes]
            loss = nn.functional.cross_entropy(model(images[mine]), labels[mine])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()


def report(model: nn.Module) -> None:
    images, labels = (tensor[TRAINING_IMAGES:] for tensor in digits())
    with torch.no_grad():
        logits = model(images)
    loss, right = nn.functional.cross_entropy(logits, labels), logits.argmax(1) == labels
    print(f"Held-out loss {loss:.4f}, accuracy {right.float().mean():.3f}")


def worker(rank: int, processes: int, epochs: int, meeting_place: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=processes)
    model = graphconv.torch.convert(network())
    list(train(nn.parallel.DistributedDataParallel(model), epochs, rank, processes))
    if rank == 0:
        report(model)
    dist.barrier()
    dist.destroy_process_group()


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--processes", type=int, default=1, choices=[1, 2, 4, 8])
    arguments = parser.parse_args(words)
    if arguments.processes == 1:
        model = graphconv.torch.convert(network())
        list(train(model, arguments.epochs))
        report(model)
        return
    with tempfile.TemporaryDirectory() as folder:
        shared = (arguments.processes, arguments.epochs, Path(folder, "store").as_uri())
        # Spawned, since OpenCL does not survive a fork.
        torch.multiprocessing.spawn(worker, shared, nprocs=arguments.processes)


if __name__ == "__main__":
    main(sys.argv[1:])
