"""Estimates whether a warp-level kernel's registers will spill."""

from ...intrinsics.emit import Operand, WarpEmitter
from ..kernels.base import GemmKernel

_MOST_REGISTERS = 256
"""CDNA allows more, but then no second wave shares the SIMD to fill the first one's pauses."""
_SPARE_REGISTERS = 56
"""For addresses and loads in flight."""
_LEAST_BOUNDED = 64
"""TileLang gives fewer threads no launch bounds on AMD, so clang leaves room for the largest block."""


def is_gathered(kernel: GemmKernel[WarpEmitter], operand: Operand) -> bool:
    """Without a transposing load, it comes an element at a time, with a register for each."""
    return not operand.k_major and (operand.dtype.itemsize == 1 or kernel.target.is_amd)


def spills(kernel: GemmKernel[WarpEmitter]) -> bool:
    desc, emitter = kernel.desc, kernel.emitter
    registers = emitter.partition.registers * desc.accum.itemsize / 4
    for operand, path in zip(kernel.operands, desc.staging, strict=True):  # A direct load has a mask and an address.
        held = emitter.elements(operand) * (1.25 * emitter.k_steps if path == "direct" else 1)
        registers += held * max(2 if is_gathered(kernel, operand) else 1, operand.dtype.itemsize) / 4
    if desc.format.decodes:  # The weights, once decoded.
        registers += 4 * emitter.elements(kernel.operands[1])
    if desc.target.is_amd or not desc.rows_are_aligned:  # The next tile, or its narrow copies' addresses.
        registers += kernel.stage_bytes / emitter.threads / 4
    if emitter.promotes or desc.format.group:  # Partial sums in flight, and scales.
        registers += emitter.partition.registers / 2
    if emitter.promotes and desc.format.group and "tcgen05" in desc.target.features:  # ptxas keeps more of them there.
        registers += emitter.partition.registers
    is_unbounded = desc.target.is_amd and emitter.threads < _LEAST_BOUNDED
    threads = desc.target.max_threads if is_unbounded else emitter.threads
    return registers + _SPARE_REGISTERS > min(_MOST_REGISTERS, desc.target.registers // threads)
