"""Everything that a program does with a buffer, before it is lowered."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..runtime._tilelang.ir import Node, PrimFunc, intrinsic, nodes, tir

_ADDRESSES = "region", "access_ptr", "address_of"
_REASONS = {
    "read": "the kernel reads it",
    "write": "the kernel writes it",
    "slice": "a slice of it is used as a vector",
    "view": "another buffer is a view of its memory",
    "region": "T.{by} takes it",
    "pointer": "its address goes to {by}",
    "annotation": "it has an entry in {by}",
}


@dataclass(frozen=True, eq=False)
class Use:
    """A tile operation takes a "region", and anything else that sees more than one element a "pointer"."""

    kind: Literal["read", "write", "slice", "view", "region", "pointer", "annotation"]
    by: str = "code that the pass cannot follow"
    """The name of the intrinsic or the annotation."""
    call: Node = None
    position: int = 0
    """Among the call's arguments."""

    def __str__(self) -> str:
        return _REASONS[self.kind].format(by=self.by)


def uses_of(program: PrimFunc, buffer: Any) -> list[Use]:
    """The first element of a region or a pointer counts as a read too."""
    everything = nodes(program.body)
    bound = {node.var: node.value for node in everything if isinstance(node, tir.Bind)}

    def is_element(node: Node) -> bool:
        return isinstance(node, tir.BufferLoad) and node.buffer.data.same_as(buffer.data)

    def is_address(node: Node) -> bool:
        node = bound.get(node, node)
        return intrinsic(node) in _ADDRESSES and is_element(bound.get(node.args[0], node.args[0]))

    found, passed = [], set()
    for node in everything:
        if isinstance(node, tir.BufferLoad | tir.BufferStore):
            if node.buffer.data.same_as(buffer.data) or is_address(node.buffer.data):
                found.append(_element_use(node, buffer))
        elif isinstance(node, tir.SBlock):
            found.extend(_block_uses(node, buffer))
        elif node.same_as(buffer.data):
            found.append(Use("pointer"))
        elif isinstance(node, tir.Bind) and isinstance(node.value, tir.Var) and is_address(node.value):
            found.append(Use("view"))
        elif isinstance(node, tir.Call) and intrinsic(node) not in _ADDRESSES:
            for position, argument in enumerate(node.args):
                # An intrinsic that gives no value may take an element by reference.
                if is_address(argument) or (is_element(argument) and node.dtype in ("handle", "")):
                    passed.add(bound.get(argument, argument))
                    found.append(_argument_use(node, position))
    return found + [Use("pointer") for node in everything if is_address(node) and bound.get(node, node) not in passed]


def _element_use(node: Node, buffer: Any) -> Use:
    if not node.buffer.same_as(buffer):
        return Use("view")
    if any(index.dtype.lanes > 1 for index in node.indices):
        return Use("slice")
    return Use("read" if isinstance(node, tir.BufferLoad) else "write")


def _argument_use(call: Node, position: int) -> Use:
    name = intrinsic(call) or "a function"
    if intrinsic(call.args[position]) == "region":
        return Use("region", name, call, position)
    return Use("pointer", call.args[0].value if name.endswith("_extern") else name, call, position)


def _block_uses(block: Node, buffer: Any) -> Iterator[Use]:
    if any(match.source.buffer.data.same_as(buffer.data) for match in block.match_buffers):
        yield Use("view")
    if any(region.buffer.same_as(buffer) for region in (*block.reads, *block.writes)):
        yield Use("annotation", "a block's reads or writes")
    for name, entries in block.annotations.items():
        if isinstance(entries, Mapping) and (buffer.data in entries or buffer in entries):
            yield Use("annotation", str(name))
