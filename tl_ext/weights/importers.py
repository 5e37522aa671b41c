"""Repacks the tensors of other packages' checkpoints, without requantising them."""

from collections.abc import Sequence

import torch

from ..formats.fp8_block import BLOCK, Fp8Block
from ..formats.int4 import Int4
from ..formats.preshuffle import unshuffled
from ..formats.w8a8 import Fp8, Int8
from ..intrinsics.emit import positive_ints
from ..intrinsics.layout import Preshuffle, ceil_div
from . import checkpoint as check
from .header import operand_dtype
from .packed import PackedWeight, pack
from .quantize import from_parts
from .zero_points import gptq_zeros, nibbles

Tensor = torch.Tensor
_WORD = (torch.int32,)
_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def from_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor, target: str | None) -> PackedWeight:
    return from_parts(*Int4.from_tensors(codes, scales, zeros, groups), target)


def from_8bit(values: Tensor, scales: Tensor, dtype: torch.dtype, target: str | None) -> PackedWeight:
    """The fp32 scales are [N], or one for each block."""
    format = Int8 if values.dtype == torch.int8 else Fp8 if scales.dim() == 1 else Fp8Block
    return from_parts(*format.from_tensors(values, scales, dtype), target)


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    version: int,
    group_size: int | None = None,
    quantizer: str | None = None,
    target: str | None = None,
) -> PackedWeight:
    """A 4-bit GPTQ layer. `version` is 1 for the `checkpoint_format` "gptq" or none, and 2 for "gptq_v2".

    `quantizer` names the package that wrote it, as the config's `meta.quantizer` does.
    """
    if not isinstance(quantizer, str | None):
        raise TypeError(f'quantizer must be a name such as "gptqmodel", or None, not {quantizer!r:.80}')
    if type(version) is not int or version not in (1, 2):
        raise (ValueError if type(version) is int else TypeError)(
            f'version must be 1 for the checkpoint_format "gptq" or none, and 2 for "gptq_v2", not {version!r}'
        )
    check.tensors({"qweight": qweight, "qzeros": qzeros, "scales": scales}, g_idx=g_idx)
    check.matrix("qweight", qweight, _WORD)
    check.matrix("qzeros", qzeros, _WORD)
    check.int4_scales("scales", scales)
    (words, n), count = qweight.shape, len(scales)
    check.shape("scales", scales, (count, n), f"[G, N] for a qweight of [K/8, N] = {[words, n]}")
    check.nibbles("qzeros", qzeros, (count, n), axis=1, source="scales")
    # Only g_idx tells of a K that leaves the last word part empty.
    k = g_idx.numel() if g_idx is not None and ceil_div(g_idx.numel(), 8) == words else 8 * words
    if g_idx is not None:
        check.shape("g_idx", g_idx, (k,), f"[K] for a qweight of [K/8, N] = {[words, n]}")
    groups = check.groups("scales", scales, count, k, group_size, "g_idx", g_idx)
    codes = nibbles(qweight.T)[:, :k]
    return from_int4(codes, scales.detach().T, gptq_zeros(qzeros, codes, groups, version, quantizer), groups, target)


def from_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None, target: str | None = None
) -> PackedWeight:
    """A 4-bit AWQ layer, in the packing that its config calls "gemm"."""
    check.tensors({"qweight": qweight, "qzeros": qzeros, "scales": scales})
    check.matrix("qweight", qweight, _WORD)
    check.matrix("qzeros", qzeros, _WORD)
    check.int4_scales("scales", scales)
    k, (count, n) = len(qweight), scales.shape
    check.nibbles("qweight", qweight, (k, n), axis=1, source="scales")
    check.shape("scales", scales, (count, 8 * qweight.shape[1]), f"[G, N] for a qweight of {list(qweight.shape)}")
    check.nibbles("qzeros", qzeros, (count, n), axis=1, source="scales")
    groups = check.groups("scales", scales, count, k, group_size)
    return from_int4(_awq_rows(qweight), scales.detach().T, _awq_rows(qzeros), groups, target)


def _awq_rows(words: Tensor) -> Tensor:
    """[N, X] from [X, N/8]. A word holds the even ones of its eight rows, and then the odd ones."""
    return nibbles(words).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor | Sequence[int],
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    group_size: int | None = None,
    target: str | None = None,
) -> PackedWeight:
    """A 4-bit layer in compressed-tensors' format "pack-quantized". Only a symmetric one has no zero points."""
    required = {"weight_packed": weight_packed, "weight_scale": weight_scale}
    check.tensors(required, weight_zero_point=weight_zero_point, weight_g_idx=weight_g_idx)
    check.matrix("weight_packed", weight_packed, _WORD)
    n, k = compressed_shape(weight_shape)
    check.nibbles("weight_packed", weight_packed, (n, k), axis=1, source="weight_shape")
    scales = weight_scale.detach()
    if scales.shape in ((), (1,)):
        scales = scales.expand(n, 1)
    check.int4_scales("weight_scale", scales)
    count = scales.shape[1]
    check.shape("weight_scale", scales, (n, count), f"[N, G] for a weight_shape of {[n, k]}")
    if weight_g_idx is not None:
        check.shape("weight_g_idx", weight_g_idx, (k,), f"[K] for a weight_shape of {[n, k]}")
        if weight_g_idx.is_signed() and (weight_g_idx == -1).all():  # As it is before any calibration.
            weight_g_idx = None
    groups = check.groups("weight_scale", scales, count, k, group_size, "weight_g_idx", weight_g_idx)
    zeros = None if weight_zero_point is None else _compressed_zeros(weight_zero_point, weight_scale.shape, n, count)
    return from_int4(nibbles(weight_packed)[:, :k], scales, zeros, groups, target)


def compressed_shape(weight_shape: Tensor | Sequence[int]) -> tuple[int, ...]:
    if isinstance(weight_shape, Tensor):
        check.tensors({"weight_shape": weight_shape})
        weight_shape = weight_shape.flatten()[:8].tolist() if weight_shape.numel() > 8 else weight_shape.tolist()
    return positive_ints(weight_shape, 2, "weight_shape")


def _compressed_zeros(points: Tensor, scale_shape: torch.Size, n: int, count: int) -> Tensor:
    """They are packed along N, or else signed bytes in the scales' shape, as the one of a whole tensor is."""
    name = "weight_zero_point"
    if points.dtype != torch.int8:
        check.matrix(name, points, _WORD)
        check.nibbles(name, points, (n, count), axis=0, source="weight_scale")
        return nibbles(points.T)[:, :n].T
    check.shape(name, points, scale_shape, "weight_scale's shape, since it is int8 and so not packed")
    if points.min() < -8 or points.max() > 7:
        raise ValueError(f"{name} has values outside -8 to 7; {check.ONLY_4_BITS}")
    return (points + 8).to(torch.uint8).expand(n, count)


def from_fp8_block(weight: Tensor, weight_scale_inv: Tensor, *, target: str | None = None) -> PackedWeight:
    """An e4m3 [N, K] weight with a scale for each block of 128 by 128. The scale multiplies, despite its name."""
    scales, top = block_scales(weight, weight_scale_inv), torch.finfo(weight.dtype).max
    if scales.min() > top and weight.float().abs().max() == top:
        raise ValueError(
            f"weight_scale_inv is above {top:g} in every block, as GPTQModel's is, which divides; pass its reciprocal"
        )
    return from_8bit(weight.detach(), scales, torch.bfloat16, target)


def block_scales(weight: Tensor, weight_scale_inv: Tensor) -> Tensor:
    """In fp32, once both tensors are checked."""
    check.tensors({"weight": weight, "weight_scale_inv": weight_scale_inv})
    check.unshuffled(weight=weight, weight_scale_inv=weight_scale_inv)
    check.matrix("weight", weight, _E4M3)
    check.no_nan("weight", weight)
    meaning = f"one scale for each block of {BLOCK} by {BLOCK} in a weight of {list(weight.shape)}"
    check.shape("weight_scale_inv", weight_scale_inv, _blocks(weight), meaning)
    return check.fp32_scales("weight_scale_inv", weight_scale_inv)


def _blocks(weight: Tensor) -> tuple[int, ...]:
    return tuple(ceil_div(extent, BLOCK) for extent in weight.shape)


def from_aiter(
    weight: Tensor, scale: Tensor | None = None, *, layout: tuple[int, int] = (16, 16), target: str | None = None
) -> PackedWeight:
    """What AITER's `shuffle_weight(weight, layout)` returned for an [N, K] weight.

    Without a `scale` the result is `pack`'s. An 8-bit weight takes one scale, or one for each row as [N] or [N, 1];
    an fp8 one also takes one for each block of 128 by 128. Columns that `pad_k_to` added are dropped.
    """
    check.tensors({"weight": weight}, scale=scale)
    operand_dtype(weight.dtype, "weight")
    check.matrix("weight", weight, (weight.dtype,) if scale is None else (torch.int8, *_E4M3))
    check.no_nan("weight", weight)
    plain = _unpadded_aiter(_unshuffled_aiter(weight, layout), weight)
    if scale is None:
        return pack(plain, target=target)
    check.unshuffled(scale=scale)
    if weight.dtype in _E4M3 and scale.shape == _blocks(weight):  # The padding may have blocks of its own.
        scale = scale[:, : _blocks(plain)[1]]
    return _scaled(plain, "scale", scale, target)


def from_scaled(weight: Tensor, weight_scale: Tensor, *, target: str | None = None) -> PackedWeight:
    """An 8-bit layer of compressed-tensors."""
    check.tensors({"weight": weight, "weight_scale": weight_scale})
    check.matrix("weight", weight, (torch.int8, *_E4M3))
    check.no_nan("weight", weight)
    return _scaled(weight, "weight_scale", weight_scale, target)


def _scaled(weight: Tensor, name: str, scale: Tensor, target: str | None) -> PackedWeight:
    n, scales = len(weight), check.fp32_scales(name, scale)
    blocks = _blocks(weight) if weight.dtype in _E4M3 else None
    if scales.shape != blocks:
        if scales.shape not in ((), (1,), (1, 1), (n,), (n, 1)):
            for_blocks = f", or {list(blocks)} for blocks of {BLOCK} by {BLOCK}" if blocks else ""
            raise ValueError(
                f"{name} is {list(scale.shape)}; for this {weight.dtype} weight of {list(weight.shape)}, "
                f"pass one number, [{n}] or [{n}, 1] for its rows{for_blocks}"
            )
        scales = scales.flatten().expand(n)
    return from_8bit(weight, scales, torch.bfloat16, target)


def _unshuffled_aiter(weight: Tensor, layout: tuple[int, int]) -> Tensor:
    """A block is 16 bytes wide in every layout, whose second number only says what K is a multiple of."""
    (rows, depth), (n, k) = positive_ints(layout, 2, "layout"), weight.shape
    if (recorded := tuple(getattr(weight, "aiter_shuffle_layout", layout)))[0] != rows:
        raise ValueError(f"weight was shuffled with the layout {recorded}, not {layout}; pass layout={recorded}")
    if not getattr(weight, "is_shuffled", True):
        raise ValueError("weight.is_shuffled is False; give a plain weight to tl_ext.pack or tl_ext.from_fp8_block")
    for note in ("aiter_shuffle_is_guinterleave", "gate_up_interleave"):
        if getattr(weight, note, False):
            raise ValueError(f"weight.{note} is set, and that shuffle is not read; import the weight from before it")
    order = Preshuffle(rows, 16 // weight.itemsize, is_transpose=True)
    if n % rows or k % (2 * depth) or k % order.cols:
        raise ValueError(
            f"weight is {[n, k]}, which AITER cannot have shuffled with the layout {layout}; "
            "pass the layout that it used, or give a plain weight to tl_ext.pack"
        )
    return unshuffled(weight.reshape(order.shape(n, k)), n, k, order)


def _unpadded_aiter(plain: Tensor, noted: Tensor) -> Tensor:
    padded = plain.shape[1]
    k, recorded = getattr(noted, "aiter_original_k", padded), getattr(noted, "aiter_padded_k", padded)
    if type(k) is not int or not 0 < k <= padded or recorded != padded or plain[:, k:].float().any():
        raise ValueError(
            f"weight is {list(plain.shape)}, and not the aiter_original_k = {k!r:.20} columns and then zeros, up to "
            f"aiter_padded_k = {recorded!r:.20}, that it says; pass it as shuffle_weight returned it, with its layout"
        )
    return plain[:, :k]
