"""Reads and rewrites programs."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import tilelang
import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.transform.pass_config import normalize_pass_configs
from tvm.script.ir_builder import IRBuilder

PrimFunc: TypeAlias = Any
Node: TypeAlias = Any
"""A statement or an expression."""

tir = tvm.tirx
Analyzer = tvm.arith.Analyzer
ConstIntBound = tvm.arith.ConstIntBound
Range = tvm.ir.Range
IRModule = tvm.IRModule
FLAGS = "tl.device_compile_flags"
OWN_CONFIGS, OWN_FLAGS, RESULTS = "tilelang_pass_configs", "tilelang_compile_flags", "tilelang_out_idx"
"""The attributes in which a program carries its settings."""
_WRITES = 2
"""In the mask of a region."""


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


def written_by(root: Node) -> Iterator[Any]:
    """The buffers that it stores to, or that its tile operations write."""
    for node in nodes(root):
        if isinstance(node, tir.BufferStore):
            yield node.buffer
        elif intrinsic(node) == "region" and int(node.args[1]) & _WRITES:
            yield node.args[0].buffer


def with_distinct_names(program: PrimFunc) -> PrimFunc:
    """Each tensor in global memory gets a name of its own, which its pointer shares. The emulator finds it by that.

    A macro renames the buffers that it is given, and a `T.Tensor` view renames the pointer.
    """
    if all(buffer.name == buffer.data.name == name for buffer, name in _distinct_names(program)):
        return program
    program = pickle.loads(pickle.dumps(program))
    for buffer, name in _distinct_names(program):
        IRBuilder.name(name, buffer)
    return program


def _distinct_names(program: PrimFunc) -> list[tuple[Any, str]]:
    """Parameters that clash get back the names that they were declared with."""
    declared = {
        program.buffer_map[v]: v.name.removesuffix("_handle") for v in program.params if v in program.buffer_map
    }
    every = nodes(program.body)
    allocated = [node.buffer for node in every if isinstance(node, tir.AllocBuffer)]
    allocated += [buffer for node in every if isinstance(node, tir.SBlock) for buffer in node.alloc_buffers]
    buffers = [*declared, *(buffer for buffer in allocated if buffer.scope() == "global")]
    counts, named = Counter(buffer.name for buffer in buffers), dict[str, Any]()
    for buffer in buffers:
        name = declared.get(buffer, buffer.name) if counts[buffer.name] > 1 else buffer.name
        while name in named:
            name += "_"
        named[name] = buffer
    return [(buffer, name) for name, buffer in named.items()]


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
    per_byte: int = 1
    """Of elements narrower than a byte, which are packed along the last axis. The extents count elements."""


def parameters(program: PrimFunc) -> tuple[list[Parameter], list[Parameter]]:
    """Those that a caller passes, and the tensors that the program allocates and returns."""

    def plain(values: Any) -> tuple[int | str, ...]:
        return tuple(int(value) if isinstance(value, tir.IntImm) else str(value) for value in values)

    found = []
    for variable in program.params:
        buffer = program.buffer_map.get(variable)
        bits = 0 if buffer is None else tvm.DataType(buffer.dtype).bits
        if bits in (0, 6):  # TileLang checks tensors of six-bit floats itself.
            found.append(Parameter(variable.name if buffer is None else buffer.name, None, None))
        else:
            dtype = torch.int8 if bits < 4 else torch_dtype(buffer.dtype)
            found.append(Parameter(buffer.name, dtype, plain(buffer.shape), plain(buffer.strides), max(8 // bits, 1)))
    returned = [found[int(index)] for index in program.attrs.get(RESULTS, ())]
    return [parameter for parameter in found if parameter not in returned], returned
