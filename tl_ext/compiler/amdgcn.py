"""Builds HIP source into a code object, and reads what that takes from the card."""

import re
from pathlib import Path

from ..intrinsics.isa.targets import Target
from ..portable import HEADERS, without_includes
from ._tilelang import Lowered, hipcc_options
from .assembly import Assembly, Resources, build, most
from .toolchain import amd_compiler

_PRELUDE = Path(__file__).with_name("amdgcn.h")


def assemble(lowered: Lowered, target: Target) -> Assembly:
    """hipcc builds against ROCm's headers and TileLang's, as for a launch. A bare clang gets stand-ins for them."""
    compiler, source = amd_compiler(), lowered.source
    command = [compiler, "-x", "hip", "-O3", f"--offload-arch={target}", *hipcc_options(lowered)]
    if is_bare := "clang" in Path(compiler).name:
        command += ["-nogpuinc", "-nogpulib", "-fdeclspec", f"-I{HEADERS}", "-include", str(_PRELUDE)]
        source = without_includes(source)
    command += ["--cuda-device-only", "--no-gpu-bundle-output", "--save-temps", "-c", "-o", "kernel.hsaco"]
    try:
        text, _ = build(command, "kernel.hip", source, f"*{target}.s")
    except RuntimeError as error:
        if is_bare and (names := dict.fromkeys(re.findall(r"undeclared identifier '(\w+)'", str(error)))):
            raise RuntimeError(f"a bare clang has no {', '.join(names)}; install ROCm, or set ROCM_PATH") from None
        raise
    registers, fixed, stack = (
        most(rf"\.{field}: +(\d+)", text)
        for field in ("vgpr_count", "group_segment_fixed_size", "private_segment_fixed_size")
    )
    return Assembly(text, Resources(registers, fixed + lowered.dynamic_shared_bytes, stack))
