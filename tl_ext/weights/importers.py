"""Repacks the tensors of other packages' checkpoints, without requantising them."""

import warnings
from collections.abc import Sequence

import torch

from ..intrinsics.emit.emitter import positive_ints
from ..intrinsics.layout.bits import ceil_div
from ..intrinsics.layout.preshuffle import Preshuffle
from ..schemes import BLOCK
from . import checkpoint as check
from .header import operand_dtype
from .packed import PackedWeight, pack
from .quantised import from_8bit, from_int4
from .shuffle import unshuffled

Tensor = torch.Tensor
_WORD = (torch.int32,)
_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    version: int,
    group_size: int | None = None,
    target: str | None = None,
) -> PackedWeight:
    """A 4-bit GPTQ layer. `version` is 1 for the `checkpoint_format` "gptq" or none, and 2 for "gptq_v2"."""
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
    zeros = _nibbles(qzeros if version == 2 else _as_version_2(qzeros, n))[:, :n]
    return from_int4(_nibbles(qweight.T)[:, :k], scales.detach().T, zeros.T, groups, target)


def _as_version_2(qzeros: Tensor, n: int) -> Tensor:
    """GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next. The carry undoes that."""
    if (_nibbles(qzeros)[:, :n] == 15).any():
        warnings.warn(
            "qzeros holds zero points of 0, on which writers of GPTQ version 1 disagree. They are read as GPTQModel "
            "writes them. If AutoGPTQ wrote this layer, it overwrote their neighbours; quantise it again as version 2. "
            "For any other writer, convert qzeros yourself and pass version=2",
            stacklevel=3,
        )
    return qzeros + 0x11111111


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
    return _nibbles(words).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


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
    return from_int4(_nibbles(weight_packed)[:, :k], scales, zeros, groups, target)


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
        return _nibbles(points.T)[:, :n].T
    check.shape(name, points, scale_shape, "weight_scale's shape, since it is int8 and so not packed")
    if points.min() < -8 or points.max() > 7:
        raise ValueError(f"{name} has values outside -8 to 7; {check.ONLY_4_BITS}")
    return (points + 8).to(torch.uint8).expand(n, count)


def _nibbles(words: Tensor) -> Tensor:
    """uint8 [X, 8 * W] from int32 [X, W], the lowest first."""
    pairs = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def from_fp8_block(weight: Tensor, weight_scale_inv: Tensor, *, target: str | None = None) -> PackedWeight:
    """An e4m3 [N, K] weight with a scale for each block of 128 by 128. The scale multiplies, despite its name."""
    check.tensors({"weight": weight, "weight_scale_inv": weight_scale_inv})
    check.matrix("weight", weight, _E4M3)
    check.no_nan("weight", weight)
    meaning = f"one scale for each block of {BLOCK} by {BLOCK} in a weight of {list(weight.shape)}"
    check.shape("weight_scale_inv", weight_scale_inv, _blocks(weight), meaning)
    return from_8bit(weight.detach(), check.fp32_scales("weight_scale_inv", weight_scale_inv), torch.bfloat16, target)


def _blocks(weight: Tensor) -> tuple[int, ...]:
    return tuple(ceil_div(extent, BLOCK) for extent in weight.shape)


def from_aiter(
    weight: Tensor, scale: Tensor | None = None, *, layout: tuple[int, int] = (16, 16), target: str | None = None
) -> PackedWeight:
    """What AITER's `shuffle_weight(weight, layout)` returned for an [N, K] weight.

    Without a `scale` the result is `pack`'s. An 8-bit weight takes one scale, or one for each row as [N] or [N, 1];
    an fp8 one also takes one for each block of 128 by 128.
    """
    check.tensors({"weight": weight}, scale=scale)
    operand_dtype(weight.dtype, "weight")
    check.matrix("weight", weight, (weight.dtype,) if scale is None else (torch.int8, *_E4M3))
    check.no_nan("weight", weight)
    plain = _unshuffled_aiter(weight, layout)
    return pack(plain, target=target) if scale is None else _scaled(plain, "scale", scale, target)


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
    order = Preshuffle(rows, 16 // weight.itemsize, is_transpose=True)
    if n % rows or k % (2 * depth) or k % order.cols:
        raise ValueError(
            f"weight is {[n, k]}, which AITER cannot have shuffled with the layout {layout}; "
            "pass the layout that it used, or give a plain weight to tl_ext.pack"
        )
    return unshuffled(weight.reshape(order.shape(n, k)), n, k, order)
