"""Findings that only say what a kernel's indices were."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ..runtime._tilelang.ir import PrimFunc, nodes, tir, written_by
from .findings import Finding

_OF_INDICES = "unwritten", "overwritten", "race"


def excused(
    findings: list[Finding],
    program: PrimFunc,
    tensors: Collection[str],
    given: Collection[str],
    counted: Collection[str],
) -> tuple[list[Finding], list[str]]:
    """With warnings in place of those faults, and notes. The caller has `given` some tensors; we `counted` others."""
    if all(finding.kind == "bank_conflict" for finding in findings):
        return findings, []
    made_up, is_steered = [name for name in counted if _steer(program, [name])], _steer(program, tensors)

    def is_excused(finding: Finding) -> bool:
        is_update = finding.kind == "unwritten" and finding.buffer in given and is_steered  # As of a cache, in place.
        return is_update or (bool(made_up) and finding.kind in _OF_INDICES and finding.buffer in tensors)

    note = f"Made up {', '.join(made_up)}, which the kernel follows. Give real values to check where it writes."
    return [replace(each, is_fault=False) if is_excused(each) else each for each in findings], [note] * bool(made_up)


def _steer(program: PrimFunc, tensors: Collection[str]) -> bool:
    """Whether their values choose one of its addresses or branches."""
    every = nodes(program.body)
    reached = {buffer.data for buffer in program.buffer_map.values() if buffer.name in tensors}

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
