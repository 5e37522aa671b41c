"""Shared tiles that take a [K, N] weight to `T.gemm`, which can as well multiply them as [N, K]."""

from collections.abc import Sequence
from typing import Any

from ..runtime._tilelang.ir import Node, PrimFunc, block_with, intrinsic, rewritten, tir
from .uses import Use, uses_of
from .weight_reads import Region

_B, _TRANSPOSE_B = 1, 4
"""Among the arguments of a gemm."""


def tiles_of_k_by_n(program: PrimFunc, weight: Any) -> list[Any]:
    """All that the weight is copied to, if each is only ever a gemm's B of [K, N]. Otherwise none."""
    copies = [use.call for use in uses_of(program, weight) if use.kind == "region"]
    tiles = list(dict.fromkeys(Region.of(copy.args[1]).buffer for copy in copies))

    def multiplies(use: Use) -> bool:
        return (use.kind, use.by, use.position) == ("region", "gemm", _B) and not use.call.args[_TRANSPOSE_B].value

    def can_turn(tile: Any) -> bool:
        others = [use for use in uses_of(program, tile) if not any(copy.same_as(use.call) for copy in copies)]
        is_plain = all(multiplies(use) or use.kind in ("read", "write") for use in others)
        return tile.scope().startswith("shared") and is_plain and any(map(multiplies, others))

    return tiles if all(map(can_turn, tiles)) else []


def turned(program: PrimFunc, tile: Any) -> PrimFunc:
    """With the tile's last two axes swapped. Only gemms may still take regions of it."""
    new = tir.decl_buffer(_swapped(tile.shape), tile.dtype, tile.name, data=tile.data, scope=tile.scope())

    def turn(node: Node) -> Node | None:
        if isinstance(node, tir.BufferLoad) and node.buffer.same_as(tile):
            return tir.BufferLoad(new, _swapped(node.indices))
        if isinstance(node, tir.BufferStore) and node.buffer.same_as(tile):
            return tir.BufferStore(new, node.value, _swapped(node.indices))
        if intrinsic(node) == "region" and Region.of(node).buffer.same_as(new):
            return tir.Call(node.dtype, node.op, _swapped(node.args), node.annotations)
        if intrinsic(node) == "gemm" and Region.of(node.args[_B]).buffer.same_as(new):
            arguments = list(node.args)
            arguments[_TRANSPOSE_B] = tir.const(True, "bool")
            return tir.Call(node.dtype, node.op, arguments, node.annotations)
        if isinstance(node, tir.SBlock):
            return block_with(node, alloc_buffers=[new if old.same_as(tile) else old for old in node.alloc_buffers])
        return None

    return rewritten(program, turn)


def _swapped(values: Sequence[Node]) -> list[Node]:
    *leading, row, col = values
    return [*leading, col, row]
