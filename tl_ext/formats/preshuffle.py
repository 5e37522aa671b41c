"""Moves a matrix's elements into a preshuffled order, and back."""

import torch

from ..intrinsics.layout import Preshuffle

# Elements move as integers, which every device can index and which keep each NaN's bits.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shuffled(weight: torch.Tensor, order: Preshuffle) -> torch.Tensor:
    """Of an [N, K] one."""
    (n, k), bits = weight.shape, as_integers(weight)
    padded = torch.nn.functional.pad(bits, (0, -k % order.cols, 0, -n % order.rows))
    blocks = bits.new_empty(order.shape(n, k))
    grid, places = _blocks(blocks, order)
    grid[places] = padded.reshape(grid.shape[0], order.rows, grid.shape[1], order.cols).transpose(1, 2)
    return blocks.view(weight.dtype)


def unshuffled(blocks: torch.Tensor, n: int, k: int, order: Preshuffle) -> torch.Tensor:
    grid, places = _blocks(as_integers(blocks), order)
    padded = grid[places].transpose(1, 2).reshape(grid.shape[0] * order.rows, grid.shape[1] * order.cols)
    return padded.view(blocks.dtype)[:n, :k]


def as_integers(x: torch.Tensor) -> torch.Tensor:
    return x.detach().resolve_neg().view(_INTEGERS[x.itemsize])


def _blocks(blocks: torch.Tensor, order: Preshuffle) -> tuple[torch.Tensor, tuple[slice | torch.Tensor, ...]]:
    """A view whose first axes count blocks along N and K, and the index that gives each block as [N, K]."""
    row, col = (torch.arange(size, device=blocks.device) for size in (order.rows, order.cols))
    inside = order.index(row[:, None], col)[2:]
    return blocks if order.k_major else blocks.transpose(0, 1), (slice(None), slice(None), *inside)
