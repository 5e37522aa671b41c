"""The swizzles for AMD, against a count of the words in each bank, with the groups of lanes written out."""

from collections import defaultdict
from itertools import product

import pytest
from cases import AMD

from tl_ext.intrinsics import WarpEmitter
from tl_ext.intrinsics.isa.targets import TARGETS

EIGHTS = [range(first, first + 8) for first in range(0, 64, 8)]
CDNA3 = [
    [0, 1, 2, 3, 20, 21, 22, 23],
    [4, 5, 6, 7, 16, 17, 18, 19],
    [8, 9, 10, 11, 28, 29, 30, 31],
    [12, 13, 14, 15, 24, 25, 26, 27],
]
CDNA4 = [CDNA3[0] + CDNA3[3], CDNA3[1] + CDNA3[2]]
READS = {
    "gfx90a": (32, CDNA3),
    "gfx942": (32, CDNA3),
    "gfx950": (64, CDNA4),
    "gfx1100": (32, CDNA3),
    "gfx1201": (32, EIGHTS[:4]),
}


def passes(addresses, banks):
    words = defaultdict(set)
    for word in (address // 4 + i for address in addresses for i in range(4)):
        words[word % banks].add(word)
    return max(map(len, words.values()))


@pytest.mark.parametrize("target", AMD)
@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_16_byte_reads_and_writes_have_no_conflicts(target, dtype):
    size, (banks, groups), lanes = 2 if dtype == "fp16" else 1, READS[target], TARGETS[target].warp_size
    for depth, k_pack, shuffled in product([128, 256, 64], [1, 2], [False, True]):
        if (target, depth, k_pack) == ("gfx950", 64, 2):
            continue
        options = {"tile": (64, 64, depth // size), "warps": (1, 1), "k_pack": k_pack, "b_preshuffle": shuffled}
        emitter = WarpEmitter(dtype, "fp32" if dtype == "fp16" else "int32", target=target, **options)
        b = emitter.b
        height, width = b.shape[-2:]
        swizzle, moves = emitter.swizzle_pattern(b, (height, width)), emitter.moves(b, 16 // size, shared=True)

        def address(*index, b=b, swizzle=swizzle):
            block = index[0] * b.shape[1] + index[1] if b.order else 0
            return (block * b.shape[-2] * b.shape[-1] + swizzle.offset(*index[-2:])) * size

        assert moves.width * size == 16
        for group, half, move in product(groups, range(0, lanes, 32), range(moves.count)):
            read = [address(*b.index(*moves.address(lane=lane + half, move=move))) for lane in group]
            assert passes(read, banks) == 1, options
        for group in EIGHTS:
            flat = [divmod(lane * 16 // size, width) for lane in group]
            assert passes([address(0, row // height, row % height, col) for row, col in flat], 32) == 1, options
