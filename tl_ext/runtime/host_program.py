"""Reads from a lowered program what its host code would do, for the emulator to do instead."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from ..emulator.job import Argument, Launch, TensorMap
from ._tilelang.ir import Analyzer, children, intrinsic, statements, substituted, tir, torch_dtype
from ._tilelang.lowering import Lowered
from .tensor_maps import CREATORS, tensor_map
from .work import block_work


def _called(statement: Any) -> str | None:
    """The host function that a statement calls."""
    is_packed = isinstance(statement, tir.Evaluate) and intrinsic(statement.value) == "tvm_call_packed"
    return str(statement.value.args[0].value) if is_packed else None


class HostProgram:
    """The launches and the workspaces, given the values of the scalar parameters and of the shapes' symbols."""

    def __init__(self, lowered: Lowered, values: Mapping[str, Any], warp_size: int) -> None:
        self._lowered, self._values, self._warp_size = lowered, dict(values), warp_size
        self.launches: list[Launch] = []
        self.workspaces: dict[str, tuple[int, torch.dtype]] = {}
        self._maps: dict[Any, TensorMap] = {}
        """By their variables, since those of one tensor have one name."""
        self._run(lowered.host.body)

    def _run(self, statement: Any) -> None:
        if isinstance(statement, tir.Bind) and (value := self._known(statement.value)) is not None:
            self._values.setdefault(statement.var.name, value)
        elif isinstance(statement, tir.AllocBuffer):
            buffer = statement.buffer
            self.workspaces[buffer.data.name] = prod(map(self._value, buffer.shape)), torch_dtype(buffer.dtype)
        elif _called(statement) in CREATORS:
            creator, name, *arguments = statement.value.args
            self._maps[name] = self._tensor_map(creator.value, *arguments)
        elif _called(statement) in self._lowered.kernels:
            self.launches.append(self._launch(*statement.value.args))
        elif isinstance(statement, tir.For | tir.While | tir.IfThenElse):
            if any(_called(inner) in self._lowered.kernels for inner in statements(statement)):
                raise RuntimeError("the emulator does not support a T.Kernel under a loop or a condition")
        else:
            for child in children(statement):
                self._run(child)

    def _launch(self, name: Any, *arguments: Any) -> Launch:
        kernel = self._lowered.kernels[name.value]
        count = len(kernel.params)
        sizes = dict(zip(map(str, kernel.attrs["tirx.kernel_launch_params"]), arguments[count:], strict=False))
        grid, block, cluster = (
            tuple(self._value(sizes.get(tag + axis, 1)) for axis in "xyz")
            for tag in ("blockIdx.", "threadIdx.", "tir.cluster_dim_")
        )
        work = prod(grid) * block_work(kernel, self._values, prod(block), self._warp_size)
        shared = int(kernel.attrs.get("dyn_shared_memory_buf", 0))
        given, waits = tuple(map(self._argument, arguments[:count])), "has_cuda_pdl_sync" in kernel.attrs
        launch = Launch(name.value, grid, block, cluster, shared, given, work, starts_early=waits or prod(cluster) > 1)
        return launch.all_at_once() if kernel.attrs.get("use_cooperative_groups") else launch

    def _argument(self, expression: Any) -> Argument:
        if expression.dtype == "handle":
            return self._maps.get(expression, str(expression.name))
        scalar = torch.tensor([self._value(expression)], dtype=torch_dtype(expression.dtype))
        return bytes(scalar.view(torch.uint8).tolist())

    def _tensor_map(self, creator: str, dtype: Any, rank: Any, tensor: Any, *arguments: Any) -> TensorMap:
        if not isinstance(tensor, tir.Var):
            raise RuntimeError(f"the emulator supports TMA only from the start of a tensor, not from {tensor}")
        return tensor_map(creator, tensor.name, int(dtype), int(rank), list(map(self._value, arguments)))

    def _known(self, expression: Any) -> Any:
        simple = Analyzer().simplify(substituted(expression, self._values))
        return simple.value if isinstance(simple, tir.IntImm | tir.FloatImm) else None

    def _value(self, expression: Any) -> Any:
        value = expression if isinstance(expression, int) else self._known(expression)
        if value is None:
            raise RuntimeError(f"the emulator cannot work out {expression} from the arguments")
        return value
