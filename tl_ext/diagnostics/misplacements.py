"""Says in few words where a matrix's values have gone."""

from collections.abc import Iterator

import torch

from ..intrinsics.layout import powers
from .indices import along_axes, chosen, coverage, is_box, region

Tensor = torch.Tensor
_MOST_MOVES = 6


def misplacements(written: Tensor, rows: Tensor, columns: Tensor) -> Iterator[str]:
    """`rows` and `columns` say, for each element, whose value it holds, or -1."""
    if not written.all():
        yield coverage(written)
    known = written & (rows >= 0) & (columns >= 0)
    if (strange := written & ~known).any():
        yield f"{_where(strange)} hold values that belong to no element"
    own = torch.meshgrid(*map(torch.arange, written.shape), indexing="ij")
    moves = [(origin - place).where(known, 0) for origin, place in zip((rows, columns), own, strict=True)]
    if not (moved := (moves[0] != 0) | (moves[1] != 0)).any():
        return
    for size in powers(2 * min(written.shape), 2):
        across = own[1] % size - own[0] % size
        if (((moves[0] == across) & (moves[1] == -across)) | ~known).all():
            yield (
                "the output is transposed" if size >= max(written.shape) else f"each {size}×{size} block is transposed"
            )
            return
    whole = [
        _whole_moves(name, move, known, axis)
        for axis, (name, move) in enumerate(zip(("rows", "columns"), moves, strict=True))
    ]
    if None not in whole:
        yield from (words for each in whole for words in each or ())
        return
    examples = (
        f"{[i, j]} holds {[int(rows[i, j]), int(columns[i, j])]}" for i, j in moved.nonzero()[:_MOST_MOVES].tolist()
    )
    yield f"{_where(moved)} hold other elements' values: {', '.join(examples)}" + ", …" * (
        int(moved.sum()) > _MOST_MOVES
    )


def _where(mask: Tensor) -> str:
    return region(mask) if is_box(mask) else f"{int(mask.sum())} elements within {region(mask)}"


def _whole_moves(name: str, moves: Tensor, known: Tensor, axis: int) -> list[str] | None:
    """None unless each row, or each column, moves as one."""
    present = along_axes(known)[axis]
    distances = moves.where(known, -(2**40)).amax(1 - axis).where(present, 0)
    if ((moves != distances.unsqueeze(1 - axis)) & known).any():
        return None
    found = list(dict.fromkeys(distances[distances != 0].tolist()))
    words = [
        f"{name} {chosen(distances == by)} hold {name} {chosen((distances == by).roll(by))}"
        for by in found[:_MOST_MOVES]
    ]
    return words + [f"other {name} have moved in {len(found) - _MOST_MOVES} more ways"] * (len(found) > _MOST_MOVES)
