"""Reads from a lowered program what its host code would do, for the emulator to do instead."""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch

from ..emulator.job import Launch
from ..emulator.translate import Part
from ._tilelang import Analyzer, Lowered, Range, dtype_bytes, tir, torch_dtype

_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)|(\d+)x(\d+)x(\d+)")
_UNBOUNDED = 2**30


def shared_parts(lowered: Lowered) -> dict[str, list[Part]]:
    """For each kernel, the buffers that its dynamic shared memory is cut into."""
    found: dict[str, list[Part]] = {}
    for name, kernel in lowered.kernels.items():
        statements = list(_statements(kernel.body))
        buffers = [s.buffer for s in statements if isinstance(s, tir.DeclBuffer)]
        found[name] = []
        for cut in (s.var for s in statements if isinstance(s, tir.Bind) and _is_cut(s.value)):
            sizes = [(int(prod(b.shape)), dtype_bytes(b.dtype)) for b in buffers if b.data.same_as(cut)]
            count, itemsize = max(sizes, key=prod, default=(0, 1))
            found[name].append(Part(count * itemsize or None, itemsize))
    return found


def _is_cut(value: Any) -> bool:
    return _is_call(value, "handle_add_byte_offset") and getattr(value.args[0], "name", "") == "buf_dyn_shmem"


def _is_call(value: Any, name: str) -> bool:
    return isinstance(value, tir.Call) and value.op.name.endswith(name)


def _statements(statement: Any) -> Iterator[Any]:
    yield statement
    for child in _children(statement):
        yield from _statements(child)


def _children(statement: Any) -> list[Any]:
    if isinstance(statement, tir.SeqStmt):
        return list(statement.seq)
    children = (getattr(statement, name, None) for name in ("body", "then_case", "else_case"))
    return [child for child in children if child is not None]


class HostProgram:
    """The launches and the workspaces, given the values of the scalar parameters and of the shapes' symbols."""

    def __init__(self, lowered: Lowered, values: Mapping[str, Any], warp_size: int) -> None:
        self._lowered, self._values, self._warp_size = lowered, dict(values), warp_size
        self.launches: list[Launch] = []
        self.workspaces: dict[str, tuple[int, torch.dtype]] = {}
        self._run(lowered.host.body)

    def _run(self, statement: Any) -> None:
        if isinstance(statement, tir.Bind) and (value := self._known(statement.value)) is not None:
            self._values.setdefault(statement.var.name, value)
        elif isinstance(statement, tir.AllocBuffer):
            buffer = statement.buffer
            self.workspaces[buffer.data.name] = prod(map(self._value, buffer.shape)), torch_dtype(buffer.dtype)
        elif self._is_launch(statement):
            self.launches.append(self._launch(*statement.value.args))
        elif isinstance(statement, tir.For | tir.While | tir.IfThenElse):
            if any(map(self._is_launch, _statements(statement))):
                raise RuntimeError("the emulator does not support a T.Kernel under a loop or a condition")
        else:
            for child in _children(statement):
                self._run(child)

    def _is_launch(self, statement: Any) -> bool:
        call = statement.value if isinstance(statement, tir.Evaluate) else None
        return call is not None and _is_call(call, "call_packed") and call.args[0].value in self._lowered.kernels

    def _launch(self, name: Any, *arguments: Any) -> Launch:
        kernel = self._lowered.kernels[name.value]
        count = len(kernel.params)
        sizes = dict(zip(map(str, kernel.attrs["tirx.kernel_launch_params"]), arguments[count:], strict=False))
        grid, block = (
            tuple(self._value(sizes.get(f"{index}.{axis}", 1)) for axis in "xyz") for index in ("blockIdx", "threadIdx")
        )
        work = prod(grid) * prod(block) * self._work(kernel.body, Analyzer())
        shared = int(kernel.attrs.get("dyn_shared_memory_buf", 0))
        return Launch(name.value, grid, block, shared, tuple(map(self._argument, arguments[:count])), work)

    def _argument(self, expression: Any) -> str | bytes:
        if expression.dtype == "handle":
            return str(expression.name)
        scalar = torch.tensor([self._value(expression)], dtype=torch_dtype(expression.dtype))
        return bytes(scalar.view(torch.uint8).tolist())

    def _work(self, statement: Any, bounds: Any) -> int:
        """One thread's multiply-adds and stores, at most. A loop whose length depends on the data counts once."""
        if isinstance(statement, tir.BufferStore):
            return 1
        if isinstance(statement, tir.Evaluate) and isinstance(statement.value, tir.Call):
            words = " ".join(argument.value for argument in statement.value.args if isinstance(argument, tir.StringImm))
            shape = _SHAPE.search(words)
            return prod(int(size) for size in shape.groups(1)) // self._warp_size if shape else 1
        repeats = 1
        if isinstance(statement, tir.Bind) and "int" in statement.var.dtype:
            bounds.bind(statement.var, self._substituted(statement.value))
        elif isinstance(statement, tir.For):
            repeats = bounds.const_int_bound(self._substituted(statement.extent)).max_value
            repeats = max(repeats, 0) if repeats < _UNBOUNDED else 1
        elif isinstance(statement, tir.AttrStmt) and statement.attr_key == "thread_extent":
            bounds.bind(statement.node.var, Range(0, self._value(statement.value)))
        parts = [self._work(child, bounds) for child in _children(statement)]
        return repeats * (max(parts) if isinstance(statement, tir.IfThenElse) else sum(parts))

    def _substituted(self, expression: Any) -> Any:
        known = (v for v in tir.analysis.undefined_vars(expression) if v.name in self._values)
        return tir.stmt_functor.substitute(expression, {v: tir.const(self._values[v.name], v.dtype) for v in known})

    def _known(self, expression: Any) -> Any:
        simple = Analyzer().simplify(self._substituted(expression))
        return simple.value if isinstance(simple, tir.IntImm | tir.FloatImm) else None

    def _value(self, expression: Any) -> Any:
        value = expression if isinstance(expression, int) else self._known(expression)
        if value is None:
            raise RuntimeError(f"the emulator cannot work out {expression} from the arguments")
        return value
