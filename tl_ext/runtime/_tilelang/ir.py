"""Reads and rewrites programs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import tilelang
import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.transform.pass_config import normalize_pass_configs

PrimFunc: TypeAlias = Any
Node: TypeAlias = Any
"""A statement or an expression."""

tir = tvm.tirx
Analyzer = tvm.arith.Analyzer
Range = tvm.ir.Range
IRModule = tvm.IRModule
FLAGS = "tl.device_compile_flags"
OWN_CONFIGS, OWN_FLAGS, RESULTS = "tilelang_pass_configs", "tilelang_compile_flags", "tilelang_out_idx"
"""The attributes in which a program carries its settings."""


class ModulePass(tvm.transform.ModulePass):  # type: ignore[misc]
    def __init__(self, name: str, transform: Callable[[Any], Any]) -> None:
        make, info = tvm.ir._ffi_transform_api.MakeModulePass, tvm.transform.PassInfo(0, name, [])
        self.__init_handle_by_constructor__(make, lambda module, _: transform(module), info)


def is_prim_func(program: object) -> bool:
    return isinstance(program, tir.PrimFunc)


def children(statement: Any) -> list[Any]:
    if isinstance(statement, tir.SeqStmt):
        return list(statement.seq)
    found = (getattr(statement, name, None) for name in ("body", "then_case", "else_case"))
    return [child for child in found if child is not None]


def statements(root: Node) -> Iterator[Node]:
    """In the order of the source, with each whole before its parts."""
    yield root
    for child in children(root):
        yield from statements(child)


def nodes(root: Node) -> list[Node]:
    """Each once, with the parts before their whole."""
    found: list[Node] = []
    tir.stmt_functor.post_order_visit(root, found.append)
    return found


def intrinsic(node: Node) -> str | None:
    """The name of the one that a node calls, without its namespace."""
    return str(node.op.name).rpartition(".")[2] if isinstance(node, tir.Call) and hasattr(node.op, "name") else None


def rewritten(program: PrimFunc, change: Callable[[Node], Node | None]) -> PrimFunc:
    """`change` gives a node's replacement, or None to keep it. It sees the parts before their whole."""
    return program.with_body(tir.stmt_functor.ir_transform(program.body, None, change))


def block_with(block: Node, **changes: Any) -> Node:
    fields = "iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers", "match_buffers"
    return tir.SBlock(**{name: getattr(block, name) for name in (*fields, "annotations")} | changes)


def with_layout(program: PrimFunc, buffer: Any, layout: Any) -> PrimFunc:
    """As if the block that allocates the buffer had called `T.annotate_layout`."""

    def annotate(node: Node) -> Node | None:
        if not isinstance(node, tir.SBlock) or not any(map(buffer.same_as, node.alloc_buffers)):
            return None
        layouts = {**node.annotations.get("layout_map", {}), buffer.data: layout}
        return block_with(node, annotations={**node.annotations, "layout_map": layouts})

    return rewritten(program, annotate)


def configs_of(program: PrimFunc) -> dict[str, Any]:
    """As a JITKernel lowers with them: its compile flags follow those among its configs."""
    configs = normalize_pass_configs(dict(program.attrs.get(OWN_CONFIGS, {})))
    flags = listed(configs.get(FLAGS)) + listed(program.attrs.get(OWN_FLAGS))
    return {**configs, FLAGS: flags} if flags else dict(configs)


def listed(flags: Any) -> list[str]:
    return [flags] if isinstance(flags, str) else list(map(str, flags or ()))


def guards_global_reads(program: PrimFunc) -> bool:
    """Whether TileLang will make a read past a tensor's edge give 0, as far as the program's own options say."""
    return not configs_of(program).get("tl.disable_safe_memory_legalize")


def indexes_from_the_end(program: PrimFunc, buffer: Any) -> bool:
    """Whether TileLang will wrap one of the buffer's indices around, as it does those that it proves negative."""

    def reads(module: Any) -> list[Node]:
        return [n for n in nodes(module["main"].body) if isinstance(n, tir.BufferLoad) and n.buffer.same_as(buffer)]

    launched = tilelang.transform.MaterializeKernelLaunch()(IRModule({"main": program}))
    return set(map(str, reads(launched))) != set(map(str, reads(tilelang.transform.LegalizeNegativeIndex()(launched))))


def substituted(expression: Any, values: Mapping[str, Any]) -> Any:
    """With constants for the variables of these names."""
    known = (variable for variable in tir.analysis.undefined_vars(expression) if variable.name in values)
    return tir.stmt_functor.substitute(expression, {v: tir.const(values[v.name], v.dtype) for v in known})


def torch_dtype(dtype: object) -> torch.dtype:
    found: torch.dtype = T.dtype(dtype).as_torch()
    return found


def dtype_bytes(dtype: object) -> int:
    """At least 1."""
    return int(tvm.DataType(dtype).itemsize)


@dataclass(frozen=True)
class Parameter:
    """A tensor's extents and strides are ints, or the text of a symbol. A scalar has no shape."""

    name: str
    dtype: torch.dtype | None
    shape: tuple[int | str, ...] | None
    strides: tuple[int | str, ...] = ()


def parameters(program: PrimFunc) -> tuple[list[Parameter], list[Parameter]]:
    """Those that a caller passes, and the tensors that the program allocates and returns."""

    def plain(values: Any) -> tuple[int | str, ...]:
        return tuple(int(value) if isinstance(value, tir.IntImm) else str(value) for value in values)

    found = []
    for variable in program.params:
        buffer = program.buffer_map.get(variable)
        if buffer is None or tvm.DataType(buffer.dtype).bits < 8:  # TileLang checks packed tensors itself.
            found.append(Parameter(variable.name if buffer is None else buffer.name, None, None))
        else:
            found.append(Parameter(buffer.name, torch_dtype(buffer.dtype), plain(buffer.shape), plain(buffer.strides)))
    returned = [found[int(index)] for index in program.attrs.get(RESULTS, ())]
    return [parameter for parameter in found if parameter not in returned], returned
