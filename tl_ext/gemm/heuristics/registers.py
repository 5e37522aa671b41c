"""Estimates a warp-level kernel's registers: whether they will spill, and how many blocks they let share an SM."""

from functools import lru_cache

from ...intrinsics.emit import Operand, WarpEmitter
from ..kernels.base import GemmKernel

_MOST_REGISTERS = 256
"""CDNA allows more, but then no second wave shares the SIMD to fill the first one's pauses."""
_SPARE_REGISTERS, _AMD_SPARE = 56, 30
"""For addresses and loads in flight. RDNA 3 takes twice AMD's."""
_GENEROSITY = 1.15
_LEAST_BOUNDED = 64
"""TileLang gives fewer threads no launch bounds on AMD, so clang leaves room for the largest block."""


def is_gathered(kernel: GemmKernel[WarpEmitter], operand: Operand) -> bool:
    """Without a transposing load, it comes an element at a time, with a register for each."""
    return not operand.k_major and (operand.dtype.itemsize == 1 or kernel.target.is_amd)


def spills(kernel: GemmKernel[WarpEmitter]) -> bool:
    target, threads = kernel.target, kernel.emitter.threads
    is_unbounded = target.is_amd and threads < _LEAST_BOUNDED
    return _needed(kernel) > min(_MOST_REGISTERS, target.registers // (target.max_threads if is_unbounded else threads))


@lru_cache(maxsize=2**12)
def blocks_per_sm(kernel: GemmKernel[WarpEmitter]) -> int:
    """Compilers take more registers than they need, to load further ahead."""
    target, taken = kernel.target, min(_MOST_REGISTERS, _GENEROSITY * _needed(kernel))
    by_registers = int(target.registers / (taken * kernel.emitter.threads))
    return max(1, min(by_registers, target.sm_shared_bytes // max(1, kernel.shared_bytes)))


@lru_cache(maxsize=2**12)
def _needed(kernel: GemmKernel[WarpEmitter]) -> float:
    desc, emitter = kernel.desc, kernel.emitter
    registers = emitter.partition.registers * desc.accum.itemsize / 4
    steps_held = min(2, emitter.k_steps) if desc.target.is_amd else 1
    # A direct load has a mask and an address. nvcc keeps more of their parts from one work tile to the next.
    direct = (3 if desc.resident_k and not desc.target.is_amd else 1.25) * emitter.k_steps
    for operand, path in zip(kernel.operands, desc.staging, strict=True):
        held = emitter.elements(operand) * (direct if path == "direct" else steps_held)
        registers += held * max(2 if is_gathered(kernel, operand) else 1, operand.dtype.itemsize) / 4
    if desc.format.decodes:  # clang decodes a whole step at once. ptxas loads and decodes as the products need it.
        registers += emitter.elements(kernel.operands[1]) * (4 if desc.target.is_amd else -1)
    if desc.target.is_amd or not desc.rows_are_aligned:  # The next tile, or its narrow copies' addresses.
        registers += kernel.stage_bytes / emitter.threads / 4
    if emitter.promotes or (desc.format.group and not desc.format.decodes):  # Partial sums in flight, and scales.
        registers += emitter.partition.registers / 2
    if emitter.promotes and desc.format.group and "tcgen05" in desc.target.features:  # ptxas keeps more of them there.
        registers += emitter.partition.registers
    if not desc.target.is_amd:
        return registers + _SPARE_REGISTERS
    if desc.target.is_rdna:  # Most of a gathered tile's elements keep an address.
        gathered = (operand for operand in kernel.operands if is_gathered(kernel, operand))
        registers += 0.8 * sum(operand.depth * emitter.partition.repeats[operand.axis] for operand in gathered)
    return max(registers + _AMD_SPARE * (2 if "rdna3" in desc.target.features else 1), _in_amds_epilogue(kernel))


def _in_amds_epilogue(kernel: GemmKernel[WarpEmitter]) -> float:
    """clang keeps the addresses of each column's bias and scale from one row to the next."""
    desc, partition = kernel.desc, kernel.emitter.partition
    columns = partition.repeats[1] << sum(col > 0 for _, col in partition.atom.bases["reg"])
    for_each = 0 if kernel.has_partials or not desc.epilogue else 5 if "RowScales" in desc.format.scale_sections else 3
    return partition.registers + columns * for_each + _AMD_SPARE
