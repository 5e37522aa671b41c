"""Assembles CUDA source, and reads what the result takes from the card."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..intrinsics.isa.targets import Target
from ._tilelang import Lowered, find_host_compiler, find_nvcc


@dataclass(frozen=True)
class Resources:
    """For a program of several kernels, the most that any takes."""

    registers: int
    """Of one thread, at launch."""
    shared_bytes: int
    """Of one block, static and dynamic."""
    spill_bytes: int
    """Of one thread: its stack frame, which holds spilled registers and arrays that could not stay in registers."""


@dataclass(frozen=True)
class Assembly:
    text: str
    resources: Resources


def nvcc() -> Path:
    if path := find_nvcc():
        return path
    raise RuntimeError("nvcc not found: run `pip install 'tilelang[nvcc]'`, or set CUDA_HOME to a CUDA toolkit")


def host_compiler() -> str:
    if path := find_host_compiler():
        return path
    raise RuntimeError("no host C++ compiler found: install g++ or clang++")


def require_toolchain() -> tuple[Path, str]:
    return nvcc(), host_compiler()


def assemble(lowered: Lowered, target: Target) -> Assembly:
    """Compiles to PTX and on to machine code, with the options that a launched kernel is built with."""
    architecture = f"arch={target.name.replace('sm', 'compute')},code={target.name}"
    with tempfile.TemporaryDirectory(prefix="tl-ext-") as folder:
        Path(folder, "kernel.cu").write_text(lowered.source)
        options = ["--cubin", "-O3", "-gencode", architecture, "--keep", "--resource-usage", *lowered.flags]
        command = [str(nvcc()), f"-ccbin={host_compiler()}", *options, "kernel.cu"]
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
        if done.returncode:
            raise RuntimeError(f"nvcc could not build the kernel for {target}:\n{done.stdout}")
        ptx = Path(folder, "kernel.ptx").read_text()

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, done.stdout)), default=0)

    shared = most(r"(\d+) bytes smem") + lowered.dynamic_shared_bytes
    return Assembly(ptx, Resources(most(r"Used (\d+) registers"), shared, most(r"(\d+) bytes stack frame")))
