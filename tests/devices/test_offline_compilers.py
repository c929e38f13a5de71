"""The default kernels under Intel's and AMD's compilers, which need no GPU. -s shows the counts.

On Debian 12: apt-get install intel-opencl-icd clang-15 libclc-15
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from graphconv.kernels.common.target import Target
from tests.devices.reports import DESCRIBED
from tests.devices.workload import STRIDE_3, layer_lines, layer_nodes, network_nodes
from tests.support.markers import long

LIBCLC = "/usr/lib/clc/amdgcn--amdhsa.bc"
INTEL_NAMES = {"iris-xe": "tgllp", "a770": "acm-g10"}


def by_intel(folder, device):
    """The bytes spilled, and a remark."""
    dumps = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    command = ["ocloc", "compile", "-q", "-file", "k.cl", "-device", INTEL_NAMES[device]]
    subprocess.run(command, cwd=folder, env=os.environ | dumps, check=True)
    # After a spill it compiles again with fewer optimisations, and keeps that.
    listings = sorted(folder.glob("*_1_simd*.asm")) or sorted(folder.glob("*simd*.asm"))
    assert listings
    spills = [re.search(r"spill size (\d+)", path.read_text()) for path in listings]
    widths = {re.search(r"simd\d+", path.name)[0] for path in listings}
    return max(int(found[1]) if found else 0 for found in spills), " ".join(sorted(widths))


def by_amd(folder, device):
    command = ["clang-15", "-cl-std=CL1.2", "-target", "amdgcn-amd-amdhsa", f"-mcpu={device}"]
    command += ["-nogpulib", "-Xclang", "-mlink-builtin-bitcode", "-Xclang", LIBCLC]
    subprocess.run([*command, "-w", "-O3", "-S", "k.cl"], cwd=folder, check=True)
    listing = (folder / "k.s").read_text()
    spills, registers = (
        max(map(int, re.findall(rf"\.{field}: +(\d+)", listing)))
        for field in ("vgpr_spill_count", "vgpr_count")
    )
    return 4 * spills, f"{registers} registers"


def default_programs(device):
    target, nodes = Target(DESCRIBED[device]), []
    for dtype, layout in (("float32", "NCHW"), ("float16", "NHWC")):
        nodes += layer_nodes(target, [STRIDE_3, *layer_lines("resnet50")], dtype, layout)
    nodes += network_nodes(target, "float16")
    return {node.program: node.kernel for node in nodes}


@long
@pytest.mark.parametrize("device", [*INTEL_NAMES, "gfx906", "gfx1030"])
def test_no_default_kernel_spills(device, tmp_path):
    compile_in, tool = (by_intel, "ocloc") if device in INTEL_NAMES else (by_amd, "clang-15")
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    spilling = []
    for index, (program, kernel) in enumerate(default_programs(device).items()):
        (folder := Path(tmp_path, str(index))).mkdir()
        (folder / "k.cl").write_text(program.source)
        spilled, remark = compile_in(folder, device)
        print(device, kernel, f"{spilled} bytes spilled,", remark)
        spilling += [(kernel, spilled, program.defines)] * bool(spilled)
        shutil.rmtree(folder)
    assert not spilling
