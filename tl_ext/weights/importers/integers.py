"""Integers of 4 or 8 bits that are packed into words, with 16-bit scales and zero points."""

from collections.abc import Sequence

import torch

from ...formats.integers import Int4, WeightOnlyInt8
from ...intrinsics.emit import positive_ints
from ...intrinsics.layout import ceil_div
from .. import checkpoint as check
from ..packed import PackedWeight
from ..quantize import from_parts
from ..zero_points import fields, gptq_zeros

Tensor = torch.Tensor
BITS = 4, 8
_WORD = (torch.int32,)


def from_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor, target: str | None) -> PackedWeight:
    return from_parts(*Int4.from_tensors(codes, scales, zeros, groups), target)


def from_int8(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor, target: str | None) -> PackedWeight:
    return from_parts(*WeightOnlyInt8.from_tensors(codes, scales, zeros, groups), target)


_FROM_CODES = {4: from_int4, 8: from_int8}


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
    """A 4-bit or 8-bit GPTQ layer. `version` is 1 for the `checkpoint_format` "gptq" or none, and 2 for "gptq_v2".

    `quantizer` names the package that wrote it, as the config's `meta.quantizer` does.
    """
    if not isinstance(quantizer, str | None):
        raise TypeError(f'quantizer must be a name such as "gptqmodel", or None, not {quantizer!r:.80}')
    if type(version) is not int or version not in (1, 2):
        raise (ValueError if type(version) is int else TypeError)(
            f'version must be 1 for the checkpoint_format "gptq" or none, and 2 for "gptq_v2", not {version!r}'
        )
    bits, k = gptq_bits_and_k(qweight, qzeros, scales, g_idx)
    groups = check.groups("scales", scales, len(scales), k, group_size, "g_idx", g_idx)
    codes = fields(qweight.T, bits)[:, :k]
    zeros = gptq_zeros(qzeros, codes, groups, bits, version, quantizer)
    return _FROM_CODES[bits](codes, scales.detach().T, zeros, groups, target)


def gptq_bits_and_k(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None) -> tuple[int, int]:
    """Once the tensors are checked."""
    check.tensors({"qweight": qweight, "qzeros": qzeros, "scales": scales}, g_idx=g_idx)
    check.matrix("qweight", qweight, _WORD)
    check.matrix("qzeros", qzeros, _WORD)
    check.half_scales("scales", scales)
    (words, n), count = qweight.shape, len(scales)
    check.shape("scales", scales, (count, n), f"[G, N] for a qweight of {[words, n]}")
    widths = check.bit_widths("qzeros", qzeros, (count, n), BITS, axis=1, source="scales")
    if g_idx is not None:  # Only it tells of a K that leaves the last word part empty.
        for bits in widths:
            if g_idx.dim() == 1 and ceil_div(len(g_idx) * bits, 32) == words:
                return bits, len(g_idx)
        meaning = f"[K] for a qweight of {[words, n]}, to which qzeros gives {widths[0]} bits"
        check.shape("g_idx", g_idx, (32 // widths[0] * words,), meaning)
    return widths[0], 32 // widths[0] * words


def from_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None, target: str | None = None
) -> PackedWeight:
    """A 4-bit AWQ layer, in the packing that its config calls "gemm"."""
    check.tensors({"qweight": qweight, "qzeros": qzeros, "scales": scales})
    check.matrix("qweight", qweight, _WORD)
    check.matrix("qzeros", qzeros, _WORD)
    check.half_scales("scales", scales)
    k, (count, n) = len(qweight), scales.shape
    check.bit_widths("qweight", qweight, (k, n), (4,), axis=1, source="scales")
    check.shape("scales", scales, (count, 8 * qweight.shape[1]), f"[G, N] for a qweight of {list(qweight.shape)}")
    check.bit_widths("qzeros", qzeros, (count, n), (4,), axis=1, source="scales")
    groups = check.groups("scales", scales, count, k, group_size)
    return from_int4(_awq_rows(qweight), scales.detach().T, _awq_rows(qzeros), groups, target)


def _awq_rows(words: Tensor) -> Tensor:
    """[N, X] from [X, N/8]. A word holds the even ones of its eight rows, and then the odd ones."""
    return fields(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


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
    """A 4-bit or 8-bit layer in compressed-tensors' format "pack-quantized". A symmetric one has no zero points."""
    required = {"weight_packed": weight_packed, "weight_scale": weight_scale}
    check.tensors(required, weight_zero_point=weight_zero_point, weight_g_idx=weight_g_idx)
    bits, n, k = compressed_bits_and_shape(weight_packed, weight_shape)
    scales = weight_scale.detach()
    if scales.shape in ((), (1,)):
        scales = scales.expand(n, 1)
    check.half_scales("weight_scale", scales)
    count = scales.shape[1]
    check.shape("weight_scale", scales, (n, count), f"[N, G] for a weight_shape of {[n, k]}")
    if weight_g_idx is not None:
        check.shape("weight_g_idx", weight_g_idx, (k,), f"[K] for a weight_shape of {[n, k]}")
        if weight_g_idx.is_signed() and (weight_g_idx == -1).all():  # As it is before any calibration.
            weight_g_idx = None
    groups = check.groups("weight_scale", scales, count, k, group_size, "weight_g_idx", weight_g_idx)
    if (zeros := weight_zero_point) is not None:
        zeros = _compressed_zeros(zeros, bits, weight_scale.shape, n, count)
    return _FROM_CODES[bits](fields(weight_packed, bits)[:, :k], scales, zeros, groups, target)


def compressed_bits_and_shape(weight_packed: Tensor, weight_shape: Tensor | Sequence[int]) -> tuple[int, int, int]:
    check.matrix("weight_packed", weight_packed, _WORD)
    if isinstance(weight_shape, Tensor):
        check.tensors({"weight_shape": weight_shape})
        weight_shape = weight_shape.flatten()[:8].tolist() if weight_shape.numel() > 8 else weight_shape.tolist()
    n, k = positive_ints(weight_shape, 2, "weight_shape")
    bits, *wider = check.bit_widths("weight_packed", weight_packed, (n, k), BITS, axis=1, source="weight_shape")
    # A row of one word may have either width, and what it leaves of the word is 0.
    return wider[0] if wider and (weight_packed >> bits * k).any() else bits, n, k


def _compressed_zeros(points: Tensor, bits: int, scale_shape: torch.Size, n: int, count: int) -> Tensor:
    """They are packed along N, or else signed bytes in the scales' shape, as the one of a whole tensor is."""
    name, middle = "weight_zero_point", 1 << (bits - 1)
    if points.dtype != torch.int8:
        check.matrix(name, points, _WORD)
        check.bit_widths(name, points, (n, count), (bits,), axis=0, source="weight_scale")
        return fields(points.T, bits)[:, :n].T
    check.shape(name, points, scale_shape, "weight_scale's shape, since it is int8 and so not packed")
    if int(points.min()) < -middle or int(points.max()) >= middle:
        raise ValueError(f"{name} has values outside {-middle} to {middle - 1}, and weight_packed has {bits} bits")
    return (points.short() + middle).to(torch.uint8).expand(n, count)
