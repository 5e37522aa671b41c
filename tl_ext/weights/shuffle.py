"""Preshuffles a weight, and undoes that."""

from collections.abc import Sequence

import torch

from ..intrinsics.device import resolve_target
from ..intrinsics.emit.emitter import weight_order
from ..intrinsics.isa.dtypes import TF32
from ..intrinsics.layout.preshuffle import Preshuffle

# Elements move as integers, which every device can index and which keep each NaN's bits.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def shuffle_weight(
    x: torch.Tensor, layout: None = None, k_pack: int = 1, is_transpose: bool = False, *, target: str | None = None
) -> torch.Tensor:
    """A copy of a [K, N] weight, or of an [N, K] one if `is_transpose`, in the order that `tl_matmul` reads.

    It pads N and K with zeros to whole blocks. A float32 weight is shuffled for "tf32".
    `target=None` is the weight's GPU, or else the current one.
    """
    order = _order(x, layout, k_pack, is_transpose, target)
    if x.dim() != 2:
        raise ValueError(f"a weight has 2 axes, not the shape {list(x.shape)}; is it shuffled already?")
    weight = x.detach().resolve_neg().view(_INTEGERS[x.itemsize])
    n, k = (weight := weight if is_transpose else weight.T).shape
    padded = torch.nn.functional.pad(weight, (0, -k % order.cols, 0, -n % order.rows))
    shape = order.shape(n, k)
    blocks = padded.reshape(shape[0], order.rows, shape[1], order.cols).transpose(1, 2)
    row, col = order.block.invert()(offset=torch.arange(shape[-1], device=x.device))
    return blocks[:, :, row, col].contiguous().view(shape).view(x.dtype)


def unshuffle_weight(
    B: torch.Tensor,
    shape: Sequence[int],
    layout: None = None,
    k_pack: int = 1,
    is_transpose: bool = False,
    *,
    target: str | None = None,
) -> torch.Tensor:
    """The weight of this `shape` that `shuffle_weight`, with the same arguments, made `B` from."""
    order = _order(B, layout, k_pack, is_transpose, target)
    if not isinstance(shape, Sequence) or len(shape) != 2 or not all(isinstance(s, int) and s >= 0 for s in shape):
        raise ValueError(f"shape must be the weight's two extents, not {shape!r}")
    n, k = shape if is_transpose else reversed(shape)
    shuffled = order.shape(n, k)
    if B.shape != shuffled:
        raise ValueError(
            f"a {list(shape)} weight with is_transpose={is_transpose} "
            f"shuffles to {list(shuffled)}, not to {list(B.shape)}"
        )
    row, col = torch.arange(order.rows, device=B.device)[:, None], torch.arange(order.cols, device=B.device)
    blocks = B.detach().resolve_neg().view(_INTEGERS[B.itemsize]).flatten(2)[:, :, order.block(row=row, col=col)[0]]
    weight = blocks.transpose(1, 2).reshape(shuffled[0] * order.rows, shuffled[1] * order.cols)[:n, :k]
    return (weight if is_transpose else weight.T).contiguous().view(B.dtype)


def _order(x: torch.Tensor, layout: None, k_pack: int, is_transpose: bool, target: str | None) -> Preshuffle:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"a weight is a torch tensor, not {type(x).__name__}")
    if layout is not None:
        raise ValueError(f"layout must be None, the order that tl_matmul reads, not {layout!r}")
    if k_pack not in (1, 2):
        raise ValueError(f"k_pack must be 1 or 2, not {k_pack!r}")
    if is_transpose not in (True, False):
        raise TypeError(f"is_transpose must be True or False, not {is_transpose!r}")
    chosen = resolve_target(target, x.device if x.is_cuda else None)
    return weight_order(chosen, TF32 if x.dtype == torch.float32 else x.dtype, is_transpose)
