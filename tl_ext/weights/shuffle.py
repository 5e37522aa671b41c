"""Preshuffles a weight, and undoes that."""

from collections.abc import Sequence

import torch

from ..formats.preshuffle import shuffled, unshuffled
from ..intrinsics.device import resolve_target
from ..intrinsics.emit import positive_ints
from ..intrinsics.isa import weight_order
from ..intrinsics.layout import Preshuffle
from .dense import require_dense

Layout = tuple[int, int] | None

_MOST_IN_A_BLOCK = 2**16


def shuffle_weight(
    x: torch.Tensor, layout: Layout = None, k_pack: int = 1, is_transpose: bool = False, *, target: str | None = None
) -> torch.Tensor:
    """A copy of a [K, N] weight, or of an [N, K] one if `is_transpose`, in blocks. It pads N and K with zeros.

    `layout=None` is the order that `tl_matmul` reads on the target; `target=None` is the weight's
    GPU, or else the current one. `layout=(R, IK)` needs no target: with E = IK * k_pack, it gives
    [N/R, K/E, R, E], or [K/E, N/R, E, R] from a [K, N] weight.
    """
    order = _order(x, layout, k_pack, is_transpose, target)
    if x.dim() != 2:
        raise ValueError(f"a weight has 2 axes, not the shape {list(x.shape)}; is it shuffled already?")
    return shuffled(x if is_transpose else x.T, order)


def unshuffle_weight(
    B: torch.Tensor,
    shape: Sequence[int],
    layout: Layout = None,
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
    if B.shape != order.shape(n, k):
        raise ValueError(
            f"a {list(shape)} weight with is_transpose={is_transpose} "
            f"shuffles to {list(order.shape(n, k))}, not to {list(B.shape)}"
        )
    weight = unshuffled(B, n, k, order)
    return (weight if is_transpose else weight.T).contiguous()


def _order(x: torch.Tensor, layout: Layout, k_pack: int, is_transpose: bool, target: str | None) -> Preshuffle:
    require_dense(x, "a weight")
    if x.is_complex():
        raise TypeError(f"a weight is real, not {x.dtype}")
    if type(k_pack) is not int or k_pack not in (1, 2):
        raise ValueError(f"k_pack must be 1 or 2, not {k_pack!r}")
    if is_transpose not in (True, False):
        raise TypeError(f"is_transpose must be True or False, not {is_transpose!r}")
    if layout is None:
        return weight_order(resolve_target(target, x.device if x.is_cuda else None), x.dtype, k_pack, is_transpose)
    if target is not None:
        resolve_target(target)
    rows, depth = positive_ints(layout, 2, "layout")
    if rows * depth > _MOST_IN_A_BLOCK:
        raise ValueError(f"a layout may have {_MOST_IN_A_BLOCK} elements, and {layout} has {rows * depth}")
    return Preshuffle(rows, depth * k_pack, is_transpose)
