"""Times the same layers on two devices in turn, such as two drivers for one CPU.

python benchmarks/drivers.py "Intel(R) OpenCL" "Portable"
"""

import argparse
import math
from collections import Counter

import numpy as np
from cases import Case, read_layers

import graphconv


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", help="gpu, cpu, an index or part of a name")
    parser.add_argument("peer", help="the same, for the device to compare with")
    parser.add_argument("--layers", default="resnet50", help="a layer file, or a name in layers/")
    parser.add_argument("--case", type=Case.parse, default=Case("float32", "NHWC"))
    parser.add_argument("--batch", type=int, help="replaces each layer's batch size")
    parser.add_argument("--rounds", type=int, default=3, help="timings to take the best of")
    flags = parser.parse_args()
    runtimes = [graphconv.Runtime(flags.device), graphconv.Runtime(flags.peer)]
    totals: list[Counter[str]] = [Counter(), Counter()]
    numbers = np.random.default_rng(0).standard_normal(4099)
    layers = read_layers(flags.layers, flags.case, batch=flags.batch)
    for layer in (layer for layer in layers if layer.count):
        problem, best = layer.problem, [math.inf, math.inf]
        plans = [graphconv.sync.plan(problem, runtime=runtime) for runtime in runtimes]
        operands = [np.resize(numbers.astype(t), shape) for shape, t in problem.operands.values()]
        for side in (0, 1) * flags.rounds:
            best[side] = min(best[side], plans[side].time(*operands, repeats=1))
        for total, time_ms in zip(totals, best, strict=True):
            total.update(dict.fromkeys((problem.direction, "all"), layer.count * time_ms))
    print(" against ".join(runtime.device.platform.name for runtime in runtimes))
    for name, own_ms in sorted(totals[0].items()):
        peer_ms = totals[1][name]
        print(f"{name:<17}{own_ms:9.1f} ms{peer_ms:9.1f} ms   speed {peer_ms / own_ms:.2f}")


if __name__ == "__main__":
    main()
