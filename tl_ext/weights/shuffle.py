"""Preshuffles a weight, and undoes that."""

from collections.abc import Sequence

import torch

from ..intrinsics.device import resolve_target
from ..intrinsics.emit.emitter import positive_ints
from ..intrinsics.isa import weight_order
from ..intrinsics.layout.preshuffle import Preshuffle
from .dense import require_dense

Layout = tuple[int, int] | None

# Elements move as integers, which every device can index and which keep each NaN's bits.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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


def shuffled(weight: torch.Tensor, order: Preshuffle) -> torch.Tensor:
    """Of an [N, K] one."""
    (n, k), bits = weight.shape, _as_integers(weight)
    padded = torch.nn.functional.pad(bits, (0, -k % order.cols, 0, -n % order.rows))
    blocks = bits.new_empty(order.shape(n, k))
    grid, places = _blocks(blocks, order)
    grid[places] = padded.reshape(grid.shape[0], order.rows, grid.shape[1], order.cols).transpose(1, 2)
    return blocks.view(weight.dtype)


def unshuffled(blocks: torch.Tensor, n: int, k: int, order: Preshuffle) -> torch.Tensor:
    grid, places = _blocks(_as_integers(blocks), order)
    padded = grid[places].transpose(1, 2).reshape(grid.shape[0] * order.rows, grid.shape[1] * order.cols)
    return padded.view(blocks.dtype)[:n, :k]


def _as_integers(x: torch.Tensor) -> torch.Tensor:
    return x.detach().resolve_neg().view(_INTEGERS[x.itemsize])


def _blocks(blocks: torch.Tensor, order: Preshuffle) -> tuple[torch.Tensor, tuple[slice | torch.Tensor, ...]]:
    """A view whose first axes count blocks along N and K, and the index that gives each block as [N, K]."""
    row, col = (torch.arange(size, device=blocks.device) for size in (order.rows, order.cols))
    inside = order.index(row[:, None], col)[2:]
    return blocks if order.k_major else blocks.transpose(0, 1), (slice(None), slice(None), *inside)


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
