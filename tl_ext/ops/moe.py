"""`moe`, and its operator."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..formats import Header
from ..gemm import activation_named
from ..intrinsics.device import EMULATED
from ..intrinsics.isa import as_dtype
from ..intrinsics.layout import VECTOR_BYTES
from ..kernels.combine import CombineKernel
from ..kernels.routing import SortKernel, threads_for
from ..runtime import DeviceContext, context_of, launcher
from ..weights.header import parse
from ..weights.packed import PackedWeight
from . import mode, operands, tensors
from .experts import GroupedGemm, require_experts, require_rows
from .gradient import in_remembered_emulation
from .grouped import GroupedProduct
from .prologue import HALVES

WEIGHT_DTYPES = *HALVES, torch.float32
_MOST_GATHERED = 2**34
"""Rows are found by their offsets in vectors, in 32 bits."""


def moe(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, `down(activation(gate(x)) * up(x))`, for an x of [T, H].

    `gate_up` is a gated [E, 2I, H] weight and `down` is [E, H, I]. The ids and their weights are [T, k].
    An id of -1 or E is another rank's expert, and adds nothing.
    """
    is_eager = operands.is_eager(
        {"gate_up": gate_up, "down": down},
        {"x": x, "expert_ids": expert_ids, "expert_weights": expert_weights},
        {"gate_up_bias": gate_up_bias, "down_bias": down_bias},
    )
    if activation_named(activation) is None:
        raise ValueError("activation must name the model's own, such as 'silu', and not be None")
    weights = gate_up._data, gate_up._header, down._data, down._header
    run = _run if is_eager else _operator
    return run(x, *weights, expert_ids, expert_weights, activation, gate_up_bias, down_bias)


def moe_by_bytes(x: Tensor, *rest: Any) -> Tensor:
    """With the operator's arguments, for a server that holds the packed weights' bytes as parameters of its own."""
    is_eager = tensors.is_eager(x) and all(tensors.is_plain(each) for each in rest if isinstance(each, Tensor))
    return (_run if is_eager else _operator)(x, *rest)


def _check(x: Tensor, up: Header, down: Header, ids: Tensor, weights: Tensor, *biases: Tensor | None) -> None:
    require_experts(up, "gate_up")
    require_experts(down, "down")
    if not up.format.gated or down.format.gated:
        raise ValueError("gate_up must be gated, and down must not; pass gated=True to pack, quantize or cat")
    if down.shape != (wanted := (up.experts, up.k, up.outputs)):
        raise ValueError(f"down must be {list(wanted)} for a gate_up of {list(up.shape)}, not {list(down.shape)}")
    if x.dim() != 2 or x.shape[1] != up.k:
        raise ValueError(f"x must be [T, {up.k}] for a gate_up of {list(up.shape)}, not {list(x.shape)}")
    for name, tensor, allowed in [
        ("x", x, HALVES),
        ("expert_ids", ids, (torch.int32, torch.int64)),
        ("expert_weights", weights, WEIGHT_DTYPES),
    ]:
        if tensor.dtype not in allowed:
            raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")
    if ids.dim() != 2 or ids.shape[0] != x.shape[0] or weights.shape != ids.shape:
        found = f"{list(ids.shape)} and {list(weights.shape)}"
        raise ValueError(f"expert_ids and expert_weights must both be [{x.shape[0]}, k], not {found}")
    named = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True))
    for (name, bias), w in zip(named.items(), (up, down), strict=True):
        operands.require_bias(bias, w, x.dtype, name)
    operands.require_beside(x, {"expert_ids": ids, "expert_weights": weights} | named)


def _refuse_strays(ids: Tensor, experts: int) -> None:
    """Under emulation, where the host can see them without waiting."""
    if ids.is_cpu and len(strays := ids[(ids < -1) | (ids > experts)]):
        known = f"from 0 to {experts - 1}, or -1 or {experts} for another rank's"
        raise ValueError(f"an expert's id must be {known}, not {int(strays[0])}")


def combine_kernel(context: DeviceContext, x: torch.dtype, weights: torch.dtype, hidden: int) -> CombineKernel:
    vector = VECTOR_BYTES // x.itemsize
    return CombineKernel(context.target, as_dtype(x), as_dtype(weights), 1 if hidden % vector else vector)


class Plan:
    """The launches for one layer, and one shape of the routing."""

    def __init__(
        self,
        context: DeviceContext,
        up: Header,
        down: Header,
        shape: tuple[int, int],
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
        activation: str,
        is_invariant: bool,
    ) -> None:
        (self.tokens, self.top_k), (x, ids, weights), self.context = shape, dtypes, context
        self.pairs, self.id_words, op = self.tokens * self.top_k, ids.itemsize // 4, activation_named(activation)
        require_rows(self.pairs, "T times k")
        self.up = GroupedGemm(context, up, (x, x), op, "gathered", self.pairs, is_invariant, self.top_k)
        self.down = GroupedGemm(context, down, (x, x), None, "contiguous", self.pairs, is_invariant, waits=False)
        self._sort = launcher(SortKernel(context.target, threads_for(up.experts, self.pairs)), context)
        kernel = combine_kernel(context, x, weights, up.k)
        self._combine, self._vectors = launcher(kernel, context), up.k // kernel.vector

    def __call__(
        self, x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, *biases: Tensor | None
    ) -> Tensor:
        context, address, first, second = self.context, self.context.address, self.up, self.down
        tables, tokens, slots = (first.new_table(), second.new_table()), self._new_list(), self._new_list()
        owners = self._new_list() if first.by_expert or second.by_expert else None
        self._sort(
            *(address(tables[0]), first.height, first.entries, *context.optional(owners)),
            *(self.pairs, first.header.experts, address(tables[1]), second.height, second.entries),
            *(address(ids), self.id_words, self.top_k, address(tokens), address(slots)),
        )
        inner = first(x, gate_up, biases[0], first.new_output(), owners, Tiles=tables[0], Tokens=tokens)
        rows = second(inner, down, biases[1], second.new_output(), owners, Tiles=tables[1])
        out = context.empty(tuple(x.shape), (x.shape[1], 1), x.dtype)
        self._combine(*map(address, (rows, out, weights, slots)), self.tokens, self.top_k, self._vectors)
        return out

    def _new_list(self) -> Tensor:
        return self.context.empty((self.pairs,), (1,), torch.int32)


plan_for = lru_cache(maxsize=2**14)(Plan)


def _run(
    x: Tensor,
    gate_up: Tensor,
    gate_up_header: str,
    down: Tensor,
    down_header: str,
    ids: Tensor,
    weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    first, second, context = parse(gate_up_header), parse(down_header), context_of(x.device, EMULATED.get())
    _check(x, first, second, ids, weights, gate_up_bias, down_bias)
    operands.require_beside(x, {"gate_up": gate_up, "down": down})
    if len(x) * max(x.stride(0), x.shape[1]) > _MOST_GATHERED:
        raise ValueError(f"x's rows may span {_MOST_GATHERED} elements at most; make several calls")
    _refuse_strays(ids, first.experts)
    if not ids.numel():
        return x.new_zeros(x.shape)
    with context.made_current():
        dtypes = x.dtype, ids.dtype, weights.dtype
        plan = plan_for(context, first, second, ids.shape, dtypes, activation, mode.is_invariant)
        return plan(
            x,
            operands.weight_for(gate_up, first, plan.up.header),
            operands.weight_for(down, second, plan.down.header),
            tensors.contiguous(ids),
            tensors.contiguous(weights),
            operands.bias_for(gate_up_bias, x.dtype),
            operands.bias_for(down_bias, x.dtype),
        )


_operator = torch.library.custom_op("tl_ext::moe", _run, mutates_args=())


@_operator.register_fake
def _(
    x: Tensor,
    gate_up: Tensor,
    gate_up_header: str,
    down: Tensor,
    down_header: str,
    ids: Tensor,
    weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    _check(x, parse(gate_up_header), parse(down_header), ids, weights, gate_up_bias, down_bias)
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, gate_up, ctx.gate_up_header, down, ctx.down_header, ids, weights, ctx.activation, *biases = inputs
    ctx.emulated = EMULATED.get()
    ctx.save_for_backward(x, gate_up, down, ids, weights, *biases)


@in_remembered_emulation
def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """It sorts the pairs and multiplies them again, since the forward pass keeps nothing."""
    (x, gate_up, down, ids, weights, *biases), needs = ctx.saved_tensors, ctx.needs_input_grad
    experts, (count, top_k) = parse(ctx.down_header).experts, ids.shape
    owners, pairs = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().sort(stable=True)
    offs = torch.searchsorted(owners, torch.arange(experts, device=x.device), right=True, out_int32=True)
    first = GroupedProduct(gate_up, ctx.gate_up_header, biases[0], ctx.activation, offs)
    second = GroupedProduct(down, ctx.down_header, biases[1], None, offs)
    tokens, slots, of_x, of_weights = pairs // max(top_k, 1), pairs.argsort().view(count, top_k), None, None
    sums, of_rows = first.sums(x[tokens]), gradient[tokens].float()
    if needs[6]:
        of_weights = (of_rows * second.sums(first.activated(sums).to(x.dtype))).sum(1)[slots].to(weights.dtype)
    of_rows = of_rows * weights.flatten()[pairs, None]
    of_sums = first.before_epilogue(second.of_x(of_rows, x.dtype), sums)
    if needs[0]:
        of_x = first.of_x(of_sums, x.dtype)[slots].sum(1, dtype=torch.float32).to(x.dtype)
    of_biases = first.of_bias(of_sums, needs[8]), second.of_bias(of_rows, needs[9])
    return of_x, None, None, None, None, None, of_weights, None, *of_biases


_operator.register_autograd(_backward, setup_context=_remember)
