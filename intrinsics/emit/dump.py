"""Copies registers out of a running kernel, for `tl_ext.decode_fragment`."""

from collections.abc import Callable
from math import prod

import tilelang.language as T

from ..isa.rows import Mma
from ._tilelang import Buffer, Expr, annotated_registers, constant, is_buffer, thread_extents, unravel
from .emitter import Emitter
from .matrix_core import MatrixCoreIntrinEmitter
from .view import View
from .warp import WarpEmitter

AnyEmitter = Emitter | MatrixCoreIntrinEmitter
Element = Callable[[Expr, Expr], Expr]
"""What a (thread, register) holds."""


def dump_fragment(registers: Buffer, out: object) -> None:
    """Each thread that calls it copies its part of `registers`, bit for bit, to its row of `out`.

    `registers` is a local array, or a fragment whose layout is annotated, as an emitter's accumulator
    is. `out` is a tile of the same dtype, and of the shape (the block's threads, one thread's elements).
    """
    threads = prod(thread_extents())
    holders, count, element = _elements(registers, threads)
    what, shape = "the debug buffer, with a row of registers for each thread,", (threads, count)
    view = View.of(out, shape, what)
    for start, size, extent in zip(view.origin[-2:], view.buffer.shape[-2:], shape, strict=True):
        if (constant(size - start - extent) or 0) < 0:
            raise ValueError(f"{what} needs room for {shape} from {view.origin} on, and has {view.buffer.shape}")
    if view.dtype != str(registers.dtype):
        raise TypeError(f"the debug buffer must be {registers.dtype}, as the registers are, not {view.dtype}")
    _copy(element, holders, view)


def dump_shape(emitter: AnyEmitter, operand: str) -> tuple[int, int]:
    """Of the debug buffer for an emitter's "A", "B" or "C", in a block of `emitter.threads`."""
    emitter, operand = unwrapped(emitter), operand_named(operand)
    if operand == "C":
        return emitter.threads, emitter.partition.registers
    if not isinstance(emitter, WarpEmitter):
        raise not_in_registers(emitter.instruction, operand)
    return emitter.threads, emitter.elements(emitter.a if operand == "A" else emitter.b)


def unwrapped(emitter: AnyEmitter) -> Emitter:
    """The one behind an adapter."""
    if not isinstance(emitter, AnyEmitter):
        raise TypeError(f"an emitter is needed, such as a WarpEmitter, not {emitter!r}")
    return emitter._emitter if isinstance(emitter, MatrixCoreIntrinEmitter) else emitter


def operand_named(operand: object) -> str:
    if not isinstance(operand, str) or operand.upper() not in ("A", "B", "C"):
        raise ValueError(f"the operand is A, B or C, the accumulator, not {operand!r}")
    return operand.upper()


def not_in_registers(row: Mma, operand: str) -> ValueError:
    return ValueError(f"{row.name} reads {operand} from shared memory; only C has registers")


def _elements(registers: Buffer, threads: int) -> tuple[int, int, Element]:
    """How many of a block's threads have these registers, how many each has, and what they hold."""
    if not is_buffer(registers):
        raise TypeError(f"dump_fragment takes a whole local array or fragment, not {registers!r}")
    if registers.scope() == "local":
        shape = [int(size) for size in registers.shape]
        return threads, prod(shape), lambda thread, register: registers[unravel(register, shape)]
    if registers.scope() != "local.fragment":
        raise TypeError(f"dump_fragment takes registers, and {registers.name} is in {registers.scope()}")
    if (annotated := annotated_registers(registers)) is None:
        raise ValueError(
            f"{registers.name} is a T.alloc_fragment with no annotated layout, so TileLang has yet to choose its "
            "registers; T.copy it to a tensor to see its matrix, or first give it a T.Fragment with T.annotate_layout"
        )
    return annotated


def _thread() -> Expr:
    (x, y, z), (width, height, _) = T.get_thread_bindings(), thread_extents()
    return x + width * (y + height * z)


@T.macro
def _copy(element: Element, holders: int, out: View) -> None:
    """The store must spell out the thread index, or TileLang runs it in just one of a fragment's replicas."""
    if _thread() < holders:
        for register in T.unroll(out.shape[1]):
            out.buffer[out.index((_thread(), register))] = element(_thread(), register)
