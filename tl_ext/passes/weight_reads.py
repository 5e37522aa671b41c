"""Turns a program's reads of a plain weight into reads of a preshuffled one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

from ..intrinsics.layout import Preshuffle
from ..runtime._tilelang.ir import Node, PrimFunc, dtype_bytes, guards_global_reads, intrinsic, rewritten, tir

_LOOP_OPTIONS = {"coalesced_width", "parallel_loop_layout"}
_HINTS = {"disable_tma", "eviction_policy", "prefer_instruction"}
_LINE_BYTES = 128

_Loop = tuple[Node, int]
"""A variable and its extent."""


@dataclass(frozen=True, eq=False)
class Region:
    """An argument of a tile operation."""

    buffer: Any
    origin: list[Node]
    extents: list[Node]

    @classmethod
    def of(cls, region: Node) -> "Region":
        first, _, *extents = region.args
        return cls(first.buffer, list(first.indices), extents)

    @property
    def shape(self) -> list[int] | None:
        """Without the extents of 1, which a copy skips. None if it is symbolic."""
        is_fixed = all(isinstance(extent, tir.IntImm) for extent in self.extents)
        return [int(extent) for extent in self.extents if int(extent) != 1] if is_fixed else None

    def element(self, at: Sequence[Node]) -> list[Node]:
        steps = iter(at)
        pairs = zip(self.origin, self.extents, strict=True)
        return [start if int(extent) == 1 else start + next(steps) for start, extent in pairs]

    def store(self, at: Sequence[Node], value: Node) -> Node:
        """As in `T.copy`, it converts the value, and writes nothing past an edge."""
        indices = self.element(at)
        axes = zip(indices, self.buffer.shape, self.extents, strict=True)
        inside = _inside((index, size) for index, size, extent in axes if int(extent) != 1)
        return tir.IfThenElse(inside, tir.BufferStore(self.buffer, value.astype(self.buffer.dtype), indices), None)


def copy_obstacle(copy: Node) -> str | None:
    """Why a loop over the elements would not do what this `T.copy` does."""
    if options := set(map(str, copy.annotations)) - _LOOP_OPTIONS - _HINTS:
        return f"a copy of it asks for {', '.join(sorted(options))}"
    if any(intrinsic(side) != "region" for side in copy.args):
        return "a copy of it has no extents"
    source, target = map(Region.of, copy.args)
    if source.shape is None or source.shape != target.shape:
        return f"its copy to {target.buffer.name} has extents that are symbolic, or differ between the two sides"
    return None


def reading_preshuffled(program: PrimFunc, weight: Any, order: Preshuffle) -> PrimFunc:
    """The parameter gets the order's shape, and its copies become loops that TileLang vectorises and pipelines."""

    def n_and_k(pair: Sequence[Node]) -> Sequence[Node]:
        return pair if order.is_transpose else pair[::-1]

    shape = order.shape(*n_and_k([int(extent) for extent in weight.shape]))
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    blocks = tir.decl_buffer(shape, weight.dtype, weight.name, data=weight.data, strides=strides)

    def read(at: Sequence[Node]) -> Node:
        return tir.BufferLoad(blocks, order.index(*n_and_k(at)))

    def expand_copy(node: Node) -> Node | None:
        if not isinstance(node, tir.Evaluate) or intrinsic(node.value) != "copy":
            return None
        if intrinsic(node.value.args[0]) != "region" or not Region.of(node.value.args[0]).buffer.same_as(weight):
            return None
        source, target = map(Region.of, node.value.args)
        options = {key: value for key, value in node.value.annotations.items() if key in _LOOP_OPTIONS}
        is_free = target.buffer.scope().startswith("shared") and not options
        loops, at = _walk(
            source.shape or [],
            by_columns=order.k_major and not order.is_transpose,
            panel=_LINE_BYTES // dtype_bytes(weight.dtype) if is_free else None,
        )
        load = read(source.element(at))
        # TileLang pipelines only a bare load, and guards that later.
        body = target.store(at, load if guards_global_reads(program) else _guarded(load))
        return _nest(loops, body, target.buffer.scope(), options)

    def redirect(node: Node) -> Node | None:
        return read(list(node.indices)) if isinstance(node, tir.BufferLoad) and node.buffer.same_as(weight) else None

    body = rewritten(rewritten(program, expand_copy), redirect).body
    buffers = {handle: blocks if buffer.same_as(weight) else buffer for handle, buffer in program.buffer_map.items()}
    return tir.PrimFunc(program.params, body, program.ret_type, buffers, program.attrs)


def _guarded(load: Node) -> Node:
    """The weight's last blocks are padded with zeros, so only whole ones can lie past its edges."""
    inside = _inside(zip(load.indices[:2], load.buffer.shape[:2], strict=True))
    return tir.if_then_else(inside, load, tir.const(0, load.dtype))


def _inside(axes: Iterable[tuple[Node, Node]]) -> Node:
    return reduce(tir.And, (tir.And(index >= 0, index < size) for index, size in axes), tir.const(True, "bool"))


def _walk(shape: Sequence[int], *, by_columns: bool, panel: int | None) -> tuple[list[_Loop], list[Node]]:
    """Loops over a tile, and their element. Going down one `panel` at a time, a warp reads whole lines of a block."""
    at = [tir.Var(name, "int32") for name in "ij"[: len(shape)]]
    axes = sorted(range(len(shape)), reverse=by_columns)
    loops = [(at[axis], shape[axis]) for axis in axes]
    if panel and len(loops) == 2 and loops[1][1] > panel and loops[1][1] % panel == 0:
        (inner, width), outer = loops[1], tir.Var("panel", "int32")
        loops, at[axes[1]] = [(outer, width // panel), loops[0], (inner, panel)], outer * panel + inner
    return loops, at


def _nest(loops: Sequence[_Loop], body: Node, scope: str, options: dict[str, Any]) -> Node:
    """The threads share the work, unless each fills an array of its own."""
    for depth, (variable, extent) in reversed(list(enumerate(loops))):
        if scope in ("local", "local.var"):
            kind = tir.ForKind.VECTORIZED if depth == len(loops) - 1 else tir.ForKind.SERIAL
            body = tir.For(variable, 0, extent, kind, body)
        else:
            body = tir.For(variable, 0, extent, tir.ForKind.PARALLEL, body, annotations=None if depth else options)
    return body
