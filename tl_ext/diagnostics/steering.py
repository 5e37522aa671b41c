"""Finds the tensors whose values choose a kernel's addresses or its path."""

from collections.abc import Iterator
from typing import Any

from ..runtime._tilelang.ir import PrimFunc, nodes, tir, written_by


def steers(program: PrimFunc, tensor: str) -> bool:
    every = nodes(program.body)
    reached = {buffer.data for buffer in program.buffer_map.values() if buffer.name == tensor}

    def is_reached(expression: Any) -> bool:
        return any((n.buffer.data if isinstance(n, tir.BufferLoad) else n) in reached for n in nodes(expression))

    flows = [flow for node in every for flow in _flows(node)]
    while more := {variable for value, variable in flows if variable not in reached and is_reached(value)}:
        reached |= more
    return any(is_reached(choice) for node in every for choice in _choices(node))


def _flows(node: Any) -> list[tuple[Any, Any]]:
    """Each value that it stores, and the variable or the buffer's pointer that gets it."""
    if isinstance(node, tir.Bind):
        return [(node.value, node.var)]
    if isinstance(node, tir.BufferStore | tir.Evaluate):
        return [(node.value, buffer.data) for buffer in written_by(node)]
    return []


def _choices(node: Any) -> Iterator[Any]:
    if isinstance(node, tir.BufferLoad | tir.BufferStore):
        yield from node.indices
    elif isinstance(node, tir.IfThenElse | tir.While):
        yield node.condition
    elif isinstance(node, tir.For):
        yield from (node.min, node.extent)
