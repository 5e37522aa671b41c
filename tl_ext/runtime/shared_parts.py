"""Reads from a lowered program where its shared buffers lie, so that the emulator can tell them apart."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from ..emulator.translate import Part
from ._tilelang.ir import PrimFunc, dtype_bytes, intrinsic, statements, tir
from ._tilelang.lowering import Lowered


def shared_parts(lowered: Lowered) -> dict[str, list[Part]]:
    """For each kernel, the buffers that its dynamic shared memory is cut into."""
    return {name: list(_parts(kernel, lowered.configs)) for name, kernel in lowered.kernels.items()}


def _parts(kernel: PrimFunc, configs: Mapping[str, Any]) -> Iterator[Part]:
    """One that only instructions address has lost its shape. It ends where the next starts, if none can overlap."""
    body = list(statements(kernel.body))
    buffers = [s.buffer for s in body if isinstance(s, tir.DeclBuffer)]
    starts = {s.var: int(s.value.args[1]) for s in body if isinstance(s, tir.Bind) and _is_cut(s.value)}
    ends = list(starts.values()) if configs.get("tl.disable_shared_memory_reuse") else []
    for pointer, start in starts.items():
        sizes = [_bytes(b) for b in buffers if b.data.same_as(pointer)]
        room = min((end - start for end in ends if end > start), default=None)
        yield Part(max(sizes, default=room), dtype_bytes(pointer.type_annotation.element_type.dtype))


def _bytes(buffer: Any) -> int:
    """TileLang packs 4-bit types two to a byte."""
    count = int(prod(buffer.shape))
    return (count + 1) // 2 if (buffer.dtype.bits, buffer.dtype.lanes) == (4, 1) else count * dtype_bytes(buffer.dtype)


def _is_cut(value: Any) -> bool:
    return intrinsic(value) == "handle_add_byte_offset" and getattr(value.args[0], "name", "") == "buf_dyn_shmem"
