"""Fine-tunes a pretrained ResNet-18 through torch.compile. Needs the `examples` extra.

    python examples/fine_tune.py                  # on scikit-learn's handwritten digits
    python examples/fine_tune.py --processes 2    # with DistributedDataParallel
    python examples/fine_tune.py photographs/     # which has a folder of images for each class

The weights are timm/resnet18.a1_in1k (Apache 2.0), which Ross Wightman trained on ImageNet. The
digits are E. Alpaydin's, from the UCI repository's Optical Recognition of Handwritten Digits.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from rich.progress import Progress
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

BATCH = 32
HELD_OUT_SHARE = 5


class Block(nn.Module):
    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        stride = features // channels
        self.conv1 = nn.Conv2d(channels, features, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(features, features, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(features), nn.BatchNorm2d(features)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(channels, features, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(features))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def pretrained_resnet18(classes: int) -> nn.Module:
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        blocks = Block(max(width // 2, 64), width), Block(width, width)
        model.add_module(f"layer{stage}", nn.Sequential(*blocks))
    model.mean, model.flat, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(512, classes)
    return model.to(memory_format=torch.channels_last)


def files_in(folder: Path) -> list[tuple[Path, int]]:
    """Each image, with the number of its class. Hidden files and folders are neither."""
    classes = sorted(path for path in folder.glob("[!.]*") if path.is_dir())
    return [
        (path, label)
        for label, place in enumerate(classes)
        for path in sorted(place.glob("[!.]*"))
        if path.suffix.lower() in Image.registered_extensions()
    ]


def read_images(folder: Path | None, size: int) -> tuple[Tensor, Tensor]:
    """Squares of bytes, and their labels, shuffled."""
    if folder:
        pairs = ((ImageOps.exif_transpose(Image.open(path)), n) for path, n in files_in(folder))
    else:
        digits = load_digits()
        scans = map(Image.fromarray, (digits.images * 15.9).astype(np.uint8))
        pairs = zip(scans, digits.target.tolist(), strict=True)
    squares = [(ImageOps.fit(image.convert("RGB"), (size, size)), n) for image, n in pairs]
    images, labels = (torch.from_numpy(np.array(each)) for each in zip(*squares, strict=True))
    order = torch.randperm(len(labels))
    return images[order], labels[order]


def normalised(images: Tensor) -> Tensor:
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((images / 255 - mean) / spread).permute(0, 3, 1, 2)


def fine_tune(arguments: argparse.Namespace, rank: int = 0) -> None:
    if arguments.devices:
        os.environ["GRAPHCONV_DEVICE"] = arguments.devices[rank % len(arguments.devices)]
    torch.manual_seed(0)
    images, labels = read_images(arguments.folder, arguments.size)
    held_out, processes = len(labels) // HELD_OUT_SHARE, arguments.processes
    network = pretrained_resnet18(int(labels.max()) + 1)
    model = torch.compile(network, backend="graphconv", fullgraph=True)
    if processes > 1:
        model = nn.parallel.DistributedDataParallel(model)

    batches = [
        batch[rank::processes] + held_out
        for _ in range(arguments.epochs)
        for batch in torch.randperm(len(labels) - held_out).split(BATCH)
        if len(batch) == BATCH
    ]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches))
    with Progress(disable=rank > 0) as progress:
        bar = progress.add_task("Compiling", total=len(batches))
        for batch in batches:
            loss = functional.cross_entropy(model(normalised(images[batch])), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            progress.update(bar, advance=1, description=f"Loss {loss.item():.3f}")

    if rank == 0:
        judged = torch.compile(network.eval(), backend="graphconv", options={"freezing": True})
        with torch.no_grad():
            logits = [judged(normalised(batch)) for batch in images[:held_out].split(512)]
        right = torch.cat(logits).argmax(1) == labels[:held_out]
        print(f"Accuracy on {held_out} held-out images: {right.float().mean():.3f}")


def worker(rank: int, arguments: argparse.Namespace, meeting_place: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)  # as torchrun does, or idle threads spin on the other's cores
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=arguments.processes)
    fine_tune(arguments, rank)
    dist.barrier()
    dist.destroy_process_group()


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="by default, handwritten digits")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, help="pixels a side: 224, or 32 for the digits")
    parser.add_argument("--processes", type=int, default=1, choices=[1, 2, 4, 8])
    parser.add_argument("--devices", nargs="+", help="one for each process")
    arguments = parser.parse_args(words)
    folder, least = arguments.folder, 2 * BATCH
    if folder and not (folder.is_dir() and len(files_in(folder)) >= least):
        parser.error(f"{folder} must hold a folder for each class, with {least} images in all")
    arguments.size = arguments.size or (224 if folder else 32)
    if min(arguments.epochs, arguments.size) < 1:
        parser.error("--epochs and --size must be at least 1")
    if arguments.processes == 1:
        fine_tune(arguments)
        return
    with tempfile.TemporaryDirectory() as store:
        # Spawned, since OpenCL does not survive a fork.
        shared = arguments, Path(store, "store").as_uri()
        torch.multiprocessing.spawn(worker, shared, nprocs=arguments.processes)


if __name__ == "__main__":
    main(sys.argv[1:])
