"""The instructions with which a program reaches shared memory once it is lowered, and what they cost."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..intrinsics.isa import Target
from ..intrinsics.layout import VECTOR_BYTES
from ..runtime._tilelang.ir import Node, PrimFunc, children, dtype_bytes, intrinsic, nodes, tir
from ..runtime._tilelang.lowering import lower
from .samples import Samples, Values

WORD_BYTES = 4
IDLE = -1
"""The address of a lane that takes no part."""
_MATRIX_ROWS = 8

Warp: TypeAlias = tuple[int, ...]
"""For each lane, a byte's offset in the buffer."""


@dataclass(frozen=True)
class Instruction:
    """Each lane moves `size` bytes. TMA has no lanes, and so no `warps`."""

    name: str
    size: int = VECTOR_BYTES
    writes: bool = False
    warps: tuple[Warp, ...] = ()
    """A sample of its runs."""
    weight: float = 1
    """How many runs each of those stands for."""


def traffic(program: PrimFunc, target: Target) -> dict[str, list[Instruction]]:
    """By the name of the buffer's pointer."""
    found = defaultdict(list)
    for kernel in lower(program, target).kernels.values():
        threads = {axis: int(kernel.attrs["thread_extent"].get(f"threadIdx.{axis}", 1)) for axis in "xyz"}
        for node, samples in _visits(kernel.body, Samples(threads)):
            for pointer, instruction in _instructions(node, samples, target.warp_size):
                found[pointer.name].append(instruction)
    return found


def slowdown(instructions: list[Instruction], target: Target) -> float:
    """The passes of the banks that the instructions take, over those that they would take without conflicts."""
    needed, ideal = 0.0, 0.0
    for each in instructions:
        for warp, count in Counter(each.warps).items():
            addresses = {lane: address for lane, address in enumerate(warp) if address != IDLE}
            passes = target.banks.wavefronts(addresses, each.size, each.writes, each.name.endswith("matrix"))
            needed, ideal = needed + count * each.weight * passes[0], ideal + count * each.weight * passes[1]
    return needed / ideal if ideal else 1


def _visits(statement: Node, samples: Samples) -> Iterator[tuple[Node, Samples]]:
    """Every node that may be an access, with the samples at its place."""
    if isinstance(statement, tir.SeqStmt):
        for part in statement.seq:
            yield from _visits(part, samples)
            if isinstance(part, tir.Bind):
                samples = samples.given(part.var, samples.value(part.value))
    elif isinstance(statement, tir.IfThenElse):
        for branch, holds in zip(children(statement), (True, False), strict=False):
            yield from _visits(branch, samples.where(statement.condition, holds))
    elif isinstance(statement, tir.For):
        start, extent = samples.value(statement.min, 0), samples.value(statement.extent, 0)
        yield from _visits(statement.body, samples.in_loop(statement.loop_var, start, extent))
    elif isinstance(statement, tir.AttrStmt) and statement.attr_key == "thread_extent":
        kind, _, axis = str(statement.node.thread_tag).partition(".")
        inside = samples.in_thread(statement.node.var, axis) if kind == "threadIdx" else samples
        yield from _visits(statement.body, inside)
    elif parts := children(statement):
        for part in parts:
            yield from _visits(part, samples)
    else:
        everything = nodes(statement)
        addressed = {node.args[0] for node in everything if intrinsic(node) == "address_of"}
        yield from ((node, samples) for node in everything if node not in addressed)


def _instructions(node: Node, samples: Samples, lanes: int) -> Iterator[tuple[Node, Instruction]]:
    """With the pointer that each uses."""

    def of(name: str, place: Node, size: int, writes: bool, used: int = lanes) -> Iterator[tuple[Node, Instruction]]:
        pointer, index, dtype = _located(place)
        if pointer.type_annotation.storage_scope.startswith("shared"):
            warps = _warps(samples, samples.value(index, 0) * dtype_bytes(dtype), lanes, used)
            yield pointer, Instruction(name, min(size, VECTOR_BYTES), writes, warps, samples.turns)

    name = intrinsic(node) or ""
    if isinstance(node, tir.BufferLoad | tir.BufferStore):
        index = node.indices[0]
        count = index.dtype.lanes if isinstance(index, tir.Ramp) and samples.value(index.stride) == 1 else 1
        yield from of("plain", node, count * dtype_bytes(node.buffer.dtype), isinstance(node, tir.BufferStore))
    elif name in ("ptx_ldmatrix", "ptx_stmatrix") and _is_pointer(node.args[2]):
        yield from of(name, node.args[2], VECTOR_BYTES, name == "ptx_stmatrix", _MATRIX_ROWS * int(node.args[1]))
    elif name == "ptx_cp_async" and _is_pointer(node.args[0]):
        unit = dtype_bytes(_located(node.args[0])[2]) if node.op.name.startswith("tl.") else 1
        yield from of(name, node.args[0], int(node.args[2]) * unit, True)
    elif name.startswith(("tma_load", "tma_store")):
        yield from ((_located(place)[0], Instruction("tma")) for place in node.args if _is_pointer(place))


def _is_pointer(node: Node) -> bool:
    return intrinsic(node) in ("tvm_access_ptr", "address_of")


def _located(place: Node) -> tuple[Node, Node, object]:
    """The base, the index and the dtype of an element, or of a pointer to one."""
    if intrinsic(place) == "tvm_access_ptr":
        return place.args[1], place.args[2], place.args[0].dtype
    element = place.args[0] if intrinsic(place) == "address_of" else place
    return element.buffer.data, element.indices[0], element.buffer.dtype


def _warps(samples: Samples, addresses: Values, lanes: int, used: int) -> tuple[Warp, ...]:
    """Only the first `used` lanes of each give an address."""
    threads = np.where(samples.spread(samples.active), addresses, IDLE)
    warps = np.pad(threads, ((0, 0), (0, -threads.shape[1] % lanes)), constant_values=IDLE).reshape(-1, lanes)
    warps[:, used:] = IDLE
    return tuple(tuple(warp) for warp in warps.tolist() if max(warp) != IDLE)
