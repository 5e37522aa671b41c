"""Reads a tensor map from the host program's call of the driver."""

from collections.abc import Sequence
from itertools import islice

from ..emulator.job import Axis, TensorMap

CREATORS = "__tvm_tensormap_create_tiled", "__tvm_tensormap_create_im2col"
_SPANS = {0: 16, 1: 32, 2: 64, 3: 128}
"""For each of the driver's swizzle modes."""
_FP6 = 15


def tensor_map(creator: str, tensor: str, dtype: int, rank: int, arguments: Sequence[int]) -> TensorMap:
    """The `arguments` are those after the tensor, in TileLang's order."""
    *numbers, interleave, swizzle, _, fill = arguments
    rest, is_im2col = iter(numbers), creator.endswith("im2col")

    def take(count: int) -> list[int]:
        return list(islice(rest, count))

    extents, strides = take(rank), take(rank)
    if is_im2col:
        steps, lower, upper = take(rank), [0, *take(rank - 2), 0], [0, *take(rank - 2), 0]
        box = [*reversed(take(2)), *[1] * (rank - 2)]
    else:
        box, steps, lower, upper = take(rank), take(rank), [0] * rank, [0] * rank
    lacks = {
        "6-bit elements": dtype >= _FP6,
        "interleaved channels": interleave,
        "NaN past the edges": fill,
        f"the swizzle mode {swizzle}": swizzle not in _SPANS,
        "steps between elements": set(steps[:: rank - 1] if is_im2col else steps) != {1},
    }
    for feature, is_used in lacks.items():
        if is_used:
            raise RuntimeError(f"the emulator does not support TMA with {feature}")
    axes = tuple(map(Axis, extents, strides, box, steps, lower, upper))
    return TensorMap(tensor, dtype, is_im2col, _SPANS[swizzle], axes)
