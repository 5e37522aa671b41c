"""Which element of an operand each register of each thread holds, for an instruction or for an emitter."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..intrinsics import WarpEmitter, dump_shape
from ..intrinsics.emit.dump import AnyEmitter, not_in_registers, operand_named, unwrapped
from ..intrinsics.isa import DType, Mma
from ..intrinsics.layout import BitLayout, Index, Partition

_AXES = {"A": ("m", "k"), "B": ("n", "k"), "C": ("m", "n")}


@dataclass(frozen=True)
class Holding:
    """`element` maps (thread, register) to (row, col). `registers` counts a thread's elements, not its words."""

    name: str
    axes: tuple[str, str]
    dtype: DType
    shape: tuple[int, ...]
    threads: int
    registers: int
    element: Callable[[Index, Index], tuple[Index, ...]]
    stride: int = 1
    """2 where each 16-bit element has a whole word."""

    @property
    def words(self) -> int:
        """The 32-bit words of a thread."""
        return self.registers * self.stride * self.dtype.itemsize // 4

    @property
    def holder(self) -> str:
        return "lane" if self.threads <= 64 else "thread"

    def slots(self) -> torch.Tensor:
        """For each (row, col), the places that hold it, in order, each as `thread * registers + register`."""
        slots = torch.arange(self.threads * self.registers, device="cpu")
        row, col = self.element(slots // self.registers, slots % self.registers)
        return slots[(row * self.shape[1] + col).argsort(stable=True)].reshape(*self.shape, -1)


def held_by_lanes(name: str, axes: tuple[str, str], dtype: DType, lanes: BitLayout) -> Holding:
    counts = lanes.size("lane"), lanes.size("reg")
    return Holding(name, axes, dtype, lanes.shape, *counts, lambda lane, reg: lanes(lane=lane, reg=reg))


def held_by_instruction(row: Mma, operand: str, repeats: int = 1) -> Holding:
    """`repeats` widens C, for an instruction that comes in several widths."""
    operand = operand_named(operand)
    name = f"{operand} of {row.name}"
    if operand == "C":
        return _sums(name, row.accum, Partition(row.c, (1, 1), (1, repeats)), row.c_stride)
    lanes, dtype = (row.a, row.dtype) if operand == "A" else (row.b, row.b_dtype)
    if lanes is None:
        raise not_in_registers(row, operand)
    return held_by_lanes(name, _AXES[operand], dtype, lanes)


def held_by_emitter(emitter: AnyEmitter, operand: str) -> Holding:
    """Of its accumulator, or of one step of A or B."""
    counts, emitter = dump_shape(emitter, operand), unwrapped(emitter)
    operand, row, partition = operand_named(operand), emitter.instruction, emitter.partition
    name = f"{operand} of an emitter on {row.name}"
    if operand == "C":
        return _sums(name, row.accum, partition)
    assert isinstance(emitter, WarpEmitter)
    side = emitter.a if operand == "A" else emitter.b
    part = emitter.fragment(side)

    def element(thread: Index, register: Index) -> tuple[Index, Index]:
        mn, k = part(lane=thread, reg=register)
        return partition.unit_origin(thread)[side.axis] + register // part.size("reg") * part.shape[0] + mn, k

    shape = side.extent, emitter.step_depth
    return Holding(name, _AXES[operand], side.dtype, shape, *counts, element)


def _sums(name: str, dtype: DType, sums: Partition, stride: int = 1) -> Holding:
    return Holding(name, _AXES["C"], dtype, sums.shape, sums.threads, sums.registers, sums.element, stride)
