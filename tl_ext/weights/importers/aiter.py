"""Weights that AITER has shuffled."""

import torch

from ...formats.preshuffle import unshuffled
from ...intrinsics.emit import positive_ints
from ...intrinsics.layout import Preshuffle
from .. import checkpoint as check
from ..header import operand_dtype
from ..packed import PackedWeight, pack
from .scaled import E4M3, blocks_of, from_8bit, scales_by_shape

Tensor = torch.Tensor


def from_aiter(
    weight: Tensor, scale: Tensor | None = None, *, layout: tuple[int, int] = (16, 16), target: str | None = None
) -> PackedWeight:
    """What AITER's `shuffle_weight(weight, layout)` returned for an [N, K] weight.

    Without a `scale` the result is `pack`'s. An 8-bit weight takes one scale, or one for each row as [N] or [N, 1];
    an fp8 one also takes one for each block of 128 by 128. Columns that `pad_k_to` added are dropped.
    """
    check.tensors({"weight": weight}, scale=scale)
    operand_dtype(weight.dtype, "weight")
    check.matrix("weight", weight, (weight.dtype,) if scale is None else (torch.int8, *E4M3))
    check.no_nan("weight", weight)
    plain = _unpadded(_unshuffled(weight, layout), weight)
    if scale is None:
        return pack(plain, target=target)
    check.unshuffled(scale=scale)
    if weight.dtype in E4M3 and scale.shape == blocks_of(weight):  # The padding may have blocks of its own.
        scale = scale[:, : blocks_of(plain)[1]]
    return from_8bit(plain, scales_by_shape(plain, "scale", scale), torch.bfloat16, target)


def _unshuffled(weight: Tensor, layout: tuple[int, int]) -> Tensor:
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


def _unpadded(plain: Tensor, noted: Tensor) -> Tensor:
    padded = plain.shape[1]
    k, recorded = getattr(noted, "aiter_original_k", padded), getattr(noted, "aiter_padded_k", padded)
    if type(k) is not int or not 0 < k <= padded or recorded != padded or plain[:, k:].float().any():
        raise ValueError(
            f"weight is {list(plain.shape)}, and not the aiter_original_k = {k!r:.20} columns and then zeros, up to "
            f"aiter_padded_k = {recorded!r:.20}, that it says; pass it as shuffle_weight returned it, with its layout"
        )
    return plain[:, :k]
