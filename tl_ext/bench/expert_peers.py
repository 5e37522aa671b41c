"""Other libraries' ways to a layer of experts with SwiGLU. None is a dependency.

vLLM has a whole layer. The others have only the GEMMs. They get the pairs sorted already, outside the timing, and
torch.compile makes one kernel of each step between.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import WeightFormat
from ..formats.rounding import to_8bit
from .peers import BLOCK, humming_config

Layer = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]
"""Takes x, the ids and their weights, and gives the call to time."""
Enter = Callable[[Tensor, Tensor], Layer]
"""Takes the plain gate_up and down."""
_FP8 = torch.float8_e4m3fn


@cache
def _compiled(step: Callable[..., Any]) -> Any:
    """A sweep comes near torch's own limit of 8 variants, past which a step would run eagerly and slow the peers."""
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(step, dynamic=True))  # noqa: SLF001


class _Sorted(NamedTuple):
    """Pairs by expert, whose runs each start at a multiple of a block."""

    slots: Tensor
    ends: Tensor
    padded_ends: Tensor
    size: int

    @classmethod
    def of(cls, ids: Tensor, experts: int, block: int) -> "_Sorted":
        (owners, pairs), counts = ids.flatten().sort(), ids.flatten().bincount(minlength=experts)
        padded = counts + -counts % block
        starts, slots = padded.cumsum(0) - padded, torch.empty_like(pairs)
        slots[pairs] = torch.arange(len(pairs), device=ids.device) + (starts + counts - counts.cumsum(0))[owners]
        return cls(slots, (starts + counts).int(), (starts + padded).int(), int(padded.sum()))


def _placed(x: Tensor, rows: Tensor, slots: Tensor, is_gated: bool, *outs: Tensor) -> None:
    """Copies rows of x, or their SwiGLU, to slots. With a second output for the scales, it quantises them."""
    values = x[rows].float()
    if is_gated:
        values = torch.nn.functional.silu(values[:, : x.shape[1] // 2]) * values[:, x.shape[1] // 2 :]
    if len(outs) == 2:
        groups = values.unflatten(1, (-1, BLOCK))
        outs[1][slots] = scales = groups.abs().amax(2).clamp(min=1e-30) / torch.finfo(_FP8).max
        values = (groups / scales[..., None]).flatten(1)
    outs[0][slots] = values.to(outs[0].dtype)


def _combined(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return (rows[slots.view(weights.shape)] * weights[..., None]).sum(1).to(rows.dtype)


def _on_sorted_rows(gemm: Callable[[int, Any, Tensor], Tensor], down: Tensor, block: int, fp8: bool = False) -> Layer:
    """`gemm` takes 0 or 1 for the weight, A, and the runs' ends."""
    experts, hidden, inner = down.shape

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        slots, ends, _, size = _Sorted.of(ids, experts, block)
        tokens = torch.arange(len(slots), device=x.device) // ids.shape[1]
        operands = [[x.new_zeros(size, k, dtype=_FP8 if fp8 else x.dtype)] for k in (hidden, inner)]
        for each in operands if fp8 else ():
            each.append(torch.zeros(each[0].shape[1] // BLOCK, size, device=x.device).T)

        def call() -> Tensor:
            y = x
            for which, a in enumerate(operands):
                _compiled(_placed)(y, slots if which else tokens, slots, bool(which), *a)
                y = gemm(which, tuple(a) if fp8 else a[0], ends)
            return _compiled(_combined)(y, slots, weights)  # type: ignore[no-any-return]

        return call

    return layer


def _grouped_mm(*both: Tensor) -> Layer:
    return _on_sorted_rows(
        lambda which, a, ends: torch.nn.functional.grouped_mm(a, both[which].mT, offs=ends), both[1], 1
    )


def _in_blocks(weight: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(torch.stack, zip(*(to_8bit(each, (BLOCK, BLOCK), _FP8) for each in weight), strict=True)))


def _deep_gemm(fp8: bool, *both: Tensor) -> Layer:
    library, weights = import_module("deep_gemm"), [_in_blocks(w) if fp8 else w for w in both]
    multiply = getattr(library, f"m_grouped_{'fp8_fp4' if fp8 else 'bf16'}_gemm_nt_contiguous")
    library.set_pdl(True)

    def gemm(which: int, a: Any, ends: Tensor) -> Tensor:
        out = both[which].new_empty(len(a[0] if fp8 else a), both[which].shape[1])
        multiply(a, weights[which], out, ends, use_psum_layout=True)
        return out

    return _on_sorted_rows(gemm, both[1], library.get_mk_alignment_for_contiguous_layout(), fp8)


def _humming_gemm(format: WeightFormat, weight: Tensor) -> Callable[[Tensor, int], Callable[[Tensor], Tensor]]:
    """From the ids and the pairs for each row of A, to a product that gathers A and gives a row for each pair."""
    experts, n, k = weight.shape
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "torch_dtype": weight.dtype}
    layer = import_module("humming.layer").HummingLayer(n, k, humming_config(format), num_experts=experts, **padding)
    layer.to(weight.device).load_from_unquantized(weight)
    layer.transform()
    ranges = import_module("humming.tune").get_heuristics_config(layer.humming_config, gemm_type="indexed")

    def routed(ids: Tensor, top_k: int) -> Callable[[Tensor], Tensor]:
        chosen = next(each for low, high, each in ranges if low < ids.numel() <= high)
        slots, _, ends, size = _Sorted.of(ids, experts, block := chosen["block_shape"][0])
        pairs, tops = ids.new_full((size,), ids.numel()), torch.arange(0, size, block, device=ids.device)
        pairs[slots] = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device)
        routing = {"sorted_ids": pairs, "expert_ids": torch.searchsorted(ends, tops, right=True, out_int32=True)}
        settings = {"compute_config": {"gemm_type": "indexed"}, "tuning_config": chosen | {"use_pdl": True}}
        return partial(
            layer, **routing, **settings, num_tokens_padded=ends[-1:], top_k=top_k, valid_shape_m=ids.numel()
        )

    return routed


def _humming(format: WeightFormat, gate_up: Tensor, down: Tensor) -> Layer:
    gemms = _humming_gemm(format, gate_up), _humming_gemm(format, down)

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        first, second, inner = gemms[0](ids, ids.shape[1]), gemms[1](ids, 1), x.new_empty(ids.numel(), down.shape[2])
        pairs = torch.arange(ids.numel(), device=x.device)

        def call() -> Tensor:
            _compiled(_placed)(first(x), pairs, pairs, True, inner)
            return _compiled(_combined)(second(inner), pairs, weights)  # type: ignore[no-any-return]

        return call

    return layer


def _vllm(fp8: bool, *both: Tensor) -> Layer:
    package, options = "vllm.model_executor.layers.fused_moe", {}
    if fp8:
        both, scales = zip(*map(_in_blocks, both), strict=True)
        describe = import_module(f"{package}.config").fp8_w8a8_moe_quant_config
        options["quant_config"] = describe(*scales, block_shape=[BLOCK, BLOCK])
    fused = import_module(f"{package}.fused_moe").fused_experts
    return lambda x, ids, weights: partial(fused, x, *both, weights, ids, **options)


def expert_peers(format: WeightFormat) -> dict[str, Enter]:
    if format.decodes:
        return {"Humming": partial(_humming, format)}
    if format.scheme and not format.group:
        return {}
    found: dict[str, Enter] = {} if format.scheme else {"grouped_mm": _grouped_mm}
    return found | {"vLLM": partial(_vllm, bool(format.scheme)), "DeepGEMM": partial(_deep_gemm, bool(format.scheme))}
