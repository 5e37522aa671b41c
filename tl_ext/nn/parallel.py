"""Linear layers whose weight is shared out over the ranks of a process group."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import distributed

from ..gemm import ACTIVATIONS
from ..ops.linear import linear
from ..weights.shards import shard
from .layers import customisation
from .module import Linear, PackedModule
from .training import guarded

Tensor = torch.Tensor
Move = Callable[[Tensor], Tensor]


class _Sharded(PackedModule):
    """`in_features` and `out_features` are the shard's."""

    _AXIS: ClassVar[int]

    def __init__(self, layer: Linear | torch.nn.Linear, group: "distributed.ProcessGroup | None") -> None:
        if not isinstance(layer, Linear | torch.nn.Linear):
            raise TypeError(f"{type(self).__name__} takes the whole linear layer, not a {type(layer).__name__}")
        if reason := customisation(layer):
            raise TypeError(f"cannot shard this layer: {reason}")
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError(f"call torch.distributed.init_process_group before making a {type(self).__name__}")
        super().__init__()
        self.group, self.rank, self.ranks = group, distributed.get_rank(group), distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        whole = layer if isinstance(layer, Linear) else Linear.from_linear(layer)
        if not whole.weight.scheme and whole.weight.dtype.itemsize == 1:
            raise TypeError(f"a parallel layer takes a 16-bit or a quantised weight, not a plain {whole.weight.dtype}")
        if whole.weight.gated and self._AXIS:
            raise ValueError("a gated weight is sharded along N, by ColumnParallelLinear: its product needs whole sums")
        weight, bias = shard(whole.weight, self._AXIS, self.rank, self.ranks), whole.bias
        if bias is not None and self._AXIS == 0:
            halves = bias.detach().tensor_split(1 + weight.gated)
            bias = torch.nn.Parameter(torch.cat([self._own(half) for half in halves]), bias.requires_grad)
        self._hold(weight._stand_for(whole.weight._plain), bias, whole.activation)

    def _own(self, x: Tensor) -> Tensor:
        size = x.shape[-1] // self.ranks
        return x.narrow(-1, self.rank * size, size)

    def _gathered(self, x: Tensor) -> Tensor:
        pieces = [x.new_empty(x.shape) for _ in range(self.ranks)]
        distributed.all_gather(pieces, x.contiguous(), self.group)
        return torch.cat(pieces, -1)

    def _summed(self, x: Tensor) -> Tensor:
        total = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)

    def _require_width(self, x: Tensor, width: int, remedy: str = "") -> None:
        if not isinstance(x, Tensor) or x.shape[-1:] != (width,):
            raise ValueError(f"x must be [..., {width}], not {list(getattr(x, 'shape', []))}{remedy}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.rank}, ranks={self.ranks}"

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._AXIS, self.rank, self.ranks], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has checked it, before anything was overwritten."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        ours = self.get_extra_state()
        if not torch.equal(theirs := state.get(prefix + "_extra_state", ours).cpu(), ours):
            names = (f"rank {rank} of {ranks} along {'NK'[axis]}" for axis, rank, ranks in (theirs, ours))
            raise ValueError("the state is of {}, and this layer is {}".format(*names))
        super()._load_from_state_dict(state, prefix, *rest)


class ColumnParallelLinear(_Sharded):
    """Keeps this rank's run of a layer's outputs. Every rank gives the same x, and gets its run or, gathered, all."""

    _AXIS = 0

    def __init__(
        self,
        layer: Linear | torch.nn.Linear,
        *,
        group: "distributed.ProcessGroup | None" = None,
        gather_output: bool = False,
    ) -> None:
        super().__init__(layer, group)
        self.gather_output = gather_output

    def forward(self, x: Tensor) -> Tensor:
        self._require_width(x, self.in_features)
        y = linear(_moved(self._cast(x), _same, self._summed), self.weight, self.bias, activation=self.activation)
        return guarded(_moved(y, self._gathered, self._own) if self.gather_output else y, self.weight)


class RowParallelLinear(_Sharded):
    """Keeps this rank's run of a layer's inputs. The ranks add their sums in fp32, and each gets the whole result."""

    _AXIS = 1
    _warm_out_dtype = torch.float32

    def __init__(
        self,
        layer: Linear | torch.nn.Linear,
        *,
        group: "distributed.ProcessGroup | None" = None,
        input_is_parallel: bool = True,
    ) -> None:
        super().__init__(layer, group)
        self.input_is_parallel = input_is_parallel

    def forward(self, x: Tensor) -> Tensor:
        if self.input_is_parallel:
            self._require_width(x, self.in_features, "; for a whole x, pass input_is_parallel=False")
        else:
            self._require_width(x, self.in_features * self.ranks)
            x = _moved(x, self._own, self._gathered)
        x = self._cast(x)
        sums = _moved(linear(x, self.weight, out_dtype=torch.float32), self._summed, _same)
        if self.bias is not None:
            sums = sums + self.bias
        y = ACTIVATIONS[self.activation].reference(sums) if self.activation else sums
        return guarded(y.to(x.dtype), self.weight)


def _same(x: Tensor) -> Tensor:
    return x


def _moved(x: Tensor, forward: Move, backward: Move) -> Tensor:
    """`forward(x)`, whose gradient is `backward` of the result's."""
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    return _Move.apply(x, forward, backward) if needs_gradient else forward(x)  # type: ignore[no-untyped-call]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move = backward
        return forward(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move(gradient), None, None
