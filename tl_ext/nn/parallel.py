"""Linear layers and experts whose weights are shared out over the ranks of a process group."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import distributed
from torch.nn import Parameter

from ..gemm import ACTIVATIONS
from ..ops.linear import linear
from ..ops.tensors import require_tensor
from ..weights.packed import PackedWeight
from ..weights.shards import require_even, shard
from .experts import Experts, PackedExperts
from .layers import customisation
from .module import Linear, PackedModule, additions, autocast
from .training import guarded

Tensor = torch.Tensor
Move = Callable[[Tensor], Tensor]
_AXES = "NKIE"


class _OnRank(torch.nn.Module):
    """One rank's part of a layer."""

    _AXIS: ClassVar[int]
    """Along which it is cut, among `_AXES`."""

    def __init__(self, group: "distributed.ProcessGroup | None") -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError(f"call torch.distributed.init_process_group before making a {type(self).__name__}")
        super().__init__()
        self.group, self.rank, self.ranks = group, distributed.get_rank(group), distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")

    def _own(self, x: Tensor) -> Tensor:
        size = x.shape[-1] // self.ranks
        return x.narrow(-1, self.rank * size, size)

    def _own_bias(self, bias: Tensor | None, halves: int) -> Parameter | None:
        """For a shard along N."""
        if bias is None:
            return None
        runs = [self._own(half) for half in bias.detach().tensor_split(halves, -1)]
        return Parameter(torch.cat(runs, -1), bias.requires_grad)

    def _summed(self, x: Tensor) -> Tensor:
        total = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.rank}, ranks={self.ranks}"

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._AXIS, self.rank, self.ranks], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has checked it, before anything was overwritten."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        ours = self.get_extra_state()
        if not torch.equal(theirs := state.get(prefix + "_extra_state", ours).cpu(), ours):
            names = (f"rank {rank} of {ranks} along {_AXES[axis]}" for axis, rank, ranks in (theirs, ours))
            raise ValueError("the state is of {}, and this layer is {}".format(*names))
        super()._load_from_state_dict(state, prefix, *rest)


class _Sharded(_OnRank, PackedModule):
    """`in_features` and `out_features` are the shard's."""

    def __init__(self, layer: Linear | torch.nn.Linear, group: "distributed.ProcessGroup | None") -> None:
        if not isinstance(layer, Linear | torch.nn.Linear):
            raise TypeError(f"{type(self).__name__} takes the whole linear layer, not a {type(layer).__name__}")
        if reason := customisation(layer):
            raise TypeError(f"cannot shard this layer: {reason}")
        super().__init__(group)
        whole = layer if isinstance(layer, Linear) else Linear.from_linear(layer)
        if not whole.weight.scheme and whole.weight.dtype.itemsize == 1:
            raise TypeError(f"a parallel layer takes a 16-bit or a quantised weight, not a plain {whole.weight.dtype}")
        if whole.weight.gated and self._AXIS:
            raise ValueError("a gated weight is sharded along N, by ColumnParallelLinear: its product needs whole sums")
        weight = shard(whole.weight, self._AXIS, self.rank, self.ranks)._stand_for(whole.weight._plain)
        self._hold(weight, whole.bias if self._AXIS else self._own_bias(whole.bias, 1 + weight.gated), whole.activation)

    def _gathered(self, x: Tensor) -> Tensor:
        pieces = [x.new_empty(x.shape) for _ in range(self.ranks)]
        distributed.all_gather(pieces, x.contiguous(), self.group)
        return torch.cat(pieces, -1)

    def _require_width(self, x: Tensor, width: int, remedy: str = "") -> None:
        if not isinstance(x, Tensor) or x.shape[-1:] != (width,):
            raise ValueError(f"x must be [..., {width}], not {list(getattr(x, 'shape', []))}{remedy}")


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
        x = _moved(autocast(x, self.weight), _same, self._summed)
        y = linear(x, self.weight, self.bias, activation=self.activation)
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
        x = autocast(x, self.weight)
        sums = _moved(linear(x, self.weight, out_dtype=torch.float32), self._summed, _same)
        if self.bias is not None:
            sums = sums + self.bias
        y = ACTIVATIONS[self.activation].reference(sums) if self.activation else sums
        return guarded(y.to(x.dtype), self.weight)


class _ShardedExperts(_OnRank, PackedExperts):
    """Every rank gives the same arguments. The ranks add their results in fp32, and each gets the whole."""

    def __init__(self, experts: Experts, group: "distributed.ProcessGroup | None") -> None:
        if type(experts) is not Experts:
            raise TypeError(f"{type(self).__name__} takes a whole tl_ext.nn.Experts, not a {type(experts).__name__}")
        if reason := additions(experts, ("gate_up", "down", "gate_up_bias", "down_bias")):
            raise TypeError(f"cannot shard these experts: {reason}")
        super().__init__(group)

    def _keep(self, whole: Experts, gate_up: PackedWeight, down: PackedWeight, *biases: Parameter | None) -> None:
        self._hold(
            gate_up._stand_for(whole.gate_up._plain), down._stand_for(whole.down._plain), whole.activation, *biases
        )

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        x, expert_weights = (_moved(each, _same, self._summed) for each in (x, expert_weights))
        return _moved(self._mixed(x, expert_ids, expert_weights), self._summed, _same)


class TensorParallelExperts(_ShardedExperts):
    """Keeps this rank's run of every expert's intermediate channels. Only the first rank has down's bias."""

    _AXIS = 2

    def __init__(self, experts: Experts, *, group: "distributed.ProcessGroup | None" = None) -> None:
        super().__init__(experts, group)
        down, gate_up = shard(experts.down, 1, self.rank, self.ranks), shard(experts.gate_up, 0, self.rank, self.ranks)
        self._keep(
            experts, gate_up, down, self._own_bias(experts.gate_up_bias, 2), None if self.rank else experts.down_bias
        )


class ExpertParallelExperts(_ShardedExperts):
    """Keeps this rank's run of the experts, which begins at `first_expert`. It takes the ids of the whole layer."""

    _AXIS = 3

    def __init__(self, experts: Experts, *, group: "distributed.ProcessGroup | None" = None) -> None:
        super().__init__(experts, group)
        require_even("E", experts.num_experts, self.ranks)
        count = experts.num_experts // self.ranks
        self.first_expert = self.rank * count
        run, biases = slice(self.first_expert, self.first_expert + count), (experts.gate_up_bias, experts.down_bias)
        own = (None if bias is None else Parameter(bias.detach()[run].clone(), bias.requires_grad) for bias in biases)
        self._keep(experts, experts.gate_up[run], experts.down[run], *own)

    def local_ids(self, expert_ids: Tensor) -> Tensor:
        """Their places in this rank's run, and -1 for the others. One that names no expert stays out of range."""
        is_valid = (expert_ids >= 0) & (expert_ids <= self.num_experts * self.ranks)
        is_own = expert_ids // self.num_experts == self.rank
        return torch.where(is_own, expert_ids - self.first_expert, expert_ids.masked_fill(is_valid, -1))

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        require_tensor(expert_ids, "expert_ids")
        return super().forward(x, self.local_ids(expert_ids), expert_weights)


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
