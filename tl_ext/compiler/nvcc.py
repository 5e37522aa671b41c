"""Assembles CUDA source, and reads what the result takes from the card."""

from ..intrinsics.isa.targets import Target
from ._tilelang import Lowered, nvcc_options
from .assembly import Assembly, Resources, build, most
from .toolchain import host_compiler, nvcc


def assemble(lowered: Lowered, target: Target) -> Assembly:
    """Compiles to PTX and on to machine code, with the options that a launched kernel is built with."""
    architecture = f"arch={target.name.replace('sm', 'compute')},code={target.name}"
    command = [nvcc(), f"-ccbin={host_compiler()}", "--cubin", "-O3", "-gencode", architecture, *nvcc_options(lowered)]
    ptx, log = build([*command, "--keep", "--resource-usage"], "kernel.cu", lowered.source, "kernel.ptx")
    shared = most(r"(\d+) bytes smem", log) + lowered.dynamic_shared_bytes
    return Assembly(ptx, Resources(most(r"Used (\d+) registers", log), shared, most(r"(\d+) bytes stack frame", log)))
