"""The routed experts of a mixture, on packed weights."""

from typing import Any, NamedTuple, TypeGuard

import torch

from ..ops.moe import moe
from ..weights.packed import PackedWeight
from .module import PackedHolder, as_bias, autocast, is_notice, narrow_dtype, notice, packed_like
from .training import guarded

Tensor = torch.Tensor
PROJECTIONS = {"gate_up_proj": "gate_up", "down_proj": "down"}
"""transformers' name for each, and ours. A bias has `_bias` after either."""


class Layout(NamedTuple):
    """How transformers holds one expert's plain tensors."""

    is_transposed: bool = False
    """Whether a weight is [K, N]."""
    is_interleaved: bool = False
    """Whether the gate's rows and up's alternate."""

    def by_row(self, x: Tensor) -> Tensor:
        """A view of a weight as [N, K], or of a bias."""
        return x.t() if self.is_transposed else x

    def parts(self, projection: str, rows: Tensor) -> tuple[Tensor, ...]:
        """Views of the gate's rows and of up's, or of down's."""
        if projection == "down_proj":
            return (rows,)
        return (rows[0::2], rows[1::2]) if self.is_interleaved else rows.tensor_split(2)

    def ours(self, projection: str, x: Tensor) -> Tensor:
        """A weight or a bias, as `pack` and `moe` take it."""
        rows = self.by_row(x)
        return torch.cat(self.parts(projection, rows)) if self.is_interleaved else rows

    def theirs(self, projection: str, rows: Tensor) -> Tensor:
        """The reverse."""
        parts = Layout().parts(projection, rows)
        return self.by_row(torch.stack(parts, 1).flatten(0, 1) if self.is_interleaved else rows)


class PackedExperts(PackedHolder):
    """The experts' packed weights, with their biases and activation."""

    gate_up: PackedWeight
    down: PackedWeight

    def _hold(
        self, gate_up: PackedWeight, down: PackedWeight, activation: str, *biases: torch.nn.Parameter | None
    ) -> None:
        self.gate_up, self.down, self.activation = gate_up, down, activation
        self.gate_up_bias, self.down_bias = biases
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape

    def _mixed(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        dtype = narrow_dtype(x, weight := self.down if self.gate_up.scheme else self.gate_up)
        x = x.to(dtype) if dtype else autocast(x, weight)
        biases = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        y = moe(x, self.gate_up, self.down, expert_ids, expert_weights, activation=self.activation, **biases)
        return guarded(guarded(y.float() if dtype else y, self.gate_up), self.down)

    def extra_repr(self) -> str:
        biases = f"gate_up_bias={self.gate_up_bias is not None}, down_bias={self.down_bias is not None}"
        return f"activation={self.activation}, {biases}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + projection: notice() for projection in PROJECTIONS})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """It also takes the plain tensors of transformers' module. Assigned, they replace quantised ones too."""
        layout = Layout(*self._layout)
        for projection, name in PROJECTIONS.items():
            if _has_axes(bias := state.get(f"{prefix}{projection}_bias"), 2):
                del state[f"{prefix}{projection}_bias"]
                state[f"{prefix}{name}_bias"] = torch.stack([layout.ours(projection, each) for each in bias])
            if _has_axes(plain := state.get(prefix + projection), 3):
                plain = torch.stack([layout.ours(projection, each) for each in plain])
                weight = packed_like(getattr(self, name), plain, bool(metadata.get("assign_to_params_buffers")))
                state.update(weight.state_dict(prefix=f"{prefix}{name}."))
            if _has_axes(plain, 3) or is_notice(plain):
                del state[prefix + projection]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Experts(PackedExperts):
    """`tl_ext.moe` as a module. It shares the weights, which are frozen, and the biases."""

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        *,
        activation: str = "silu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        _require_layer(gate_up, down, activation)
        super().__init__()
        biases = as_bias(gate_up_bias, gate_up, "gate_up_bias"), as_bias(down_bias, down, "down_bias")
        self._hold(gate_up, down, activation, *biases)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return self._mixed(x, expert_ids, expert_weights)


def _require_layer(gate_up: PackedWeight, down: PackedWeight, activation: str) -> None:
    """`moe` refuses what makes none, even with no tokens and on the meta device."""
    for name, weight in {"gate_up": gate_up, "down": down}.items():
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"{name} must be a PackedWeight, not a {type(weight).__name__}; see tl_ext.pack")
    dtype = next((each.dtype for each in (gate_up, down) if not each.scheme), torch.bfloat16)
    x, ids = torch.empty(0, gate_up.shape[-1], dtype=dtype, device="meta"), torch.empty(0, 1, device="meta")
    moe(x, gate_up.to("meta"), down.to("meta"), ids.int(), ids.float(), activation=activation)


def _has_axes(value: object, count: int) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == count
