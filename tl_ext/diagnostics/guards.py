"""Makes TileLang's silent guards speak.

TileLang gives 0 for a read outside a tensor, and drops a write there. By the time it adds those guards, a tile's
copy has a mask of its own, so only a kernel's own accesses can be found outside.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from ..emulator.checks import GUARD
from ..runtime._tilelang.ir import PrimFunc, children, intrinsic, nodes, tir

Found = Iterator[tuple[Any, bool, list[Any]]]
"""Accesses, each with whether it writes and the conditions under which it is made."""


def with_reports(function: PrimFunc, *, of_atomics: bool) -> PrimFunc:
    """Before each statement that would stray, a call says so. The statements stay as they are, vectors and all."""

    def reported(statement: Any, found: Found) -> Any:
        reports = [_report(*each) for each in found if of_atomics or not _is_atomic(*each[:2])]
        return tir.SeqStmt([*reports, statement]) if reports else statement

    def on_entry(node: Any) -> Any:
        """None goes on inside."""
        is_vector = isinstance(node, tir.For) and node.kind == tir.ForKind.VECTORIZED
        if is_vector or isinstance(node, tir.BufferStore | tir.Evaluate | tir.Bind):
            return reported(node, _within(node, [], {}))
        return None if isinstance(node, tir.Stmt) else node

    def on_exit(node: Any) -> Any:
        return reported(node, _accesses(node.condition, [])) if isinstance(node, tir.IfThenElse) else node

    return function.with_body(tir.stmt_functor.ir_transform(function.body, on_entry, on_exit))


def _is_atomic(access: Any, writes: bool) -> bool:
    return writes and isinstance(access, tir.BufferLoad)


def _within(statement: Any, path: list[Any], values: dict[Any, Any]) -> Found:
    """A vector strays only if its first or its last element does. `values` are those of the variables bound inside."""
    if isinstance(statement, tir.For):
        for value in (statement.min, statement.min + statement.extent - 1):
            yield from _within(statement.body, path, values | {statement.loop_var: _with(value, values)})
    elif isinstance(statement, tir.IfThenElse):
        condition = _with(statement.condition, values)
        yield from _accesses(condition, path)
        for branch, holds in zip(children(statement), (condition, tir.Not(condition)), strict=False):
            yield from _within(branch, [*path, holds], dict(values))
    elif isinstance(statement, tir.BufferStore):
        store = _with(statement, values)
        for part in (*store.indices, store.value):
            yield from _accesses(part, path)
        if store.buffer.scope() == "global":
            yield store, True, path
    elif isinstance(statement, tir.Evaluate | tir.Bind):
        yield from _accesses(value := _with(statement.value, values), path)
        if isinstance(statement, tir.Bind):
            values[statement.var] = value
    else:
        for child in children(statement):
            yield from _within(child, path, values)


def _with(node: Any, values: Mapping[Any, Any]) -> Any:
    return tir.stmt_functor.substitute(node, dict(values)) if values else node


def _accesses(expression: Any, path: list[Any]) -> Found:
    found: list[tuple[Any, bool, list[Any]]] = []

    def visit(node: Any) -> bool:
        name = intrinsic(node) or ""
        if name == "if_then_else" or isinstance(node, tir.And | tir.Or):
            condition, *branches = node.args if name else (node.a, node.b)
            holds = [tir.Not(condition)] if isinstance(node, tir.Or) else [condition, tir.Not(condition)]
            found.extend(_accesses(condition, path))
            for branch, each in zip(branches, holds, strict=False):
                found.extend(_accesses(branch, [*path, each]))
            return False
        if name.startswith("atomic") and intrinsic(node.args[0]) == "access_ptr":
            found.append((node.args[0].args[0], True, path))
        if isinstance(node, tir.BufferLoad):
            found.append((node, False, path))
        return name not in ("access_ptr", "address_of", "region")

    tir.stmt_functor.pre_order_visit(expression, visit)
    return (each for each in found if each[0].buffer.scope() == "global" and not _has_vectors(each[0]))


def _has_vectors(access: Any) -> bool:
    return any(isinstance(node, tir.Ramp) for index in access.indices for node in nodes(index))


def _report(access: Any, writes: bool, path: list[Any]) -> Any:
    axes = zip(access.indices, access.buffer.shape, strict=True)
    strays = reduce(tir.Or, (tir.Or(index < 0, index >= extent) for index, extent in axes), tir.const(False))
    call = tir.call_extern("handle", GUARD, access.buffer.name, int(writes), *access.indices)
    return tir.IfThenElse(reduce(tir.And, (*path, strays)), tir.Evaluate(call), None)
