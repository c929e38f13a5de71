"""The host's half of warp_group.cl: where `wgmma` runs, and the text that its `asm` needs."""

import re
from dataclasses import replace
from functools import cache

from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu.search import HOPPER
from graphconv.scheduler.plan.tasks import Program

FIRST_DRIVER = 580
"""The oldest that was tested. Some older ones read a tensor map's strides in other units."""


def is_native(target: Target) -> bool:
    return target.device.compute_capability == HOPPER and _is_recent(target.device.driver)


@cache
def _is_recent(driver: str) -> bool:
    version = re.search(r"\b(\d{3})\b", driver)
    return version is not None and int(version[1]) >= FIRST_DRIVER


def refusal(target: Target, backend: str) -> str | None:
    """A CPU emulates a back end that is forced on it."""
    if "wgmma" in target.excluded:
        return "the driver could not build wgmma"
    if is_native(target) or (target.backend == backend and not target.device.is_gpu):
        return None
    return f"wgmma needs an NVIDIA Hopper GPU and a driver from {FIRST_DRIVER}"


def defines(target: Target, width: int, operands: str) -> dict[str, int | str]:
    """`operands` is the text after the sums, with %a, %b and so on for its registers."""
    native = {"EMULATED": not is_native(target), "HAS_TF32_CONVERSION": True}
    return {"WIDTH": width, **native, **_asm_text(width // 2, operands)}


@cache
def _asm_text(sums: int, operands: str) -> dict[str, str]:
    numbered = re.sub("%([a-z])", lambda match: f"%{sums + ord(match[1]) - ord('a')}", operands)
    return {
        "SUM_REGISTERS": '"' + ",".join(f"%{i}" for i in range(sums)) + '"',
        "SUM_OPERANDS(sums)": ",".join(f"SUM_OPERAND((sums)[{i}])" for i in range(sums)),
        "OPERAND_REGISTERS": f'"{numbered}"',
    }


def retargeted(program: Program, target: Target) -> Program:
    return replace(program, ptx_target="sm_90a") if is_native(target) else program
