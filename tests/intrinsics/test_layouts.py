"""Swizzles, moves and partitions, against brute force."""

from collections import defaultdict
from itertools import product

import pytest
from cases import one_in
from hypothesis import given
from hypothesis import strategies as st

from tl_ext.intrinsics.isa import MMAS, matrix_copies
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.intrinsics.layout.banks import Access, Banks
from tl_ext.intrinsics.layout.bits import lane_map, rows
from tl_ext.intrinsics.layout.moves import plan
from tl_ext.intrinsics.layout.partition import Partition
from tl_ext.intrinsics.layout.swizzle import row_major_copy, solve

BANKS = Banks(32)
EIGHT_ROWS = Access(tuple(rows(8)), 16)
ITEMSIZES = st.sampled_from([1, 2, 4])


def passes(swizzle, access):
    """Counts the distinct words in the busiest bank."""
    lanes, words = lane_map(lane=access.lanes), defaultdict(set)
    for lane in range(min(lanes.size("lane"), 128 // max(access.size, 4))):
        start = swizzle.offset(*lanes(lane=lane)) * swizzle.itemsize
        for word in range(start // 4, -(-(start + access.size) // 4)):
            words[word % 32].add(word)
    return max(map(len, words.values()))


@given(st.integers(1, 6), st.integers(1, 20), ITEMSIZES)
def test_a_swizzle_permutes_whole_vectors(height, vectors, itemsize):
    vector = 16 // itemsize
    shape = 8 * height, vectors * vector
    swizzle = solve(shape, itemsize, BANKS, (row_major_copy(shape[1], itemsize, 32, writes=True), EIGHT_ROWS))
    offsets = [swizzle.offset(row, col) for row, col in product(*map(range, shape))]
    assert sorted(offsets) == list(range(len(offsets)))
    assert all(offset == offsets[i - i % vector] + i % vector for i, offset in enumerate(offsets))


@given(st.sampled_from([16, 32, 64, 128, 256, 192]), ITEMSIZES, st.permutations(rows(32)))
def test_any_reader_is_served_along_with_the_writer(row_bytes, itemsize, order):
    shape = 64, row_bytes // itemsize
    accesses = row_major_copy(shape[1], itemsize, 32, writes=True), Access(tuple(order), 16)
    swizzle = solve(shape, itemsize, BANKS, accesses)
    assert [passes(swizzle, access) for access in accesses] == [1, 1]


@given(st.sampled_from([32, 64, 128]), st.permutations(rows(32)), st.sampled_from([4, 8, 16]))
def test_the_bank_model_counts_conflicts(row_bytes, order, size):
    plain, access = solve((32, row_bytes), 1, BANKS, ()), Access(tuple(order), size)
    assert plain.passes(access, BANKS) == passes(plain, access)


@pytest.mark.parametrize("itemsize", [1, 2, 4])
@pytest.mark.parametrize("span", [32, 64, 128])
def test_eight_rows_give_the_modes_of_tma_and_wgmma(span, itemsize):
    """The hardware XORs bits 7 and up of an address into bits 4 and up."""
    shape = 32, span // itemsize
    swizzle = solve(shape, itemsize, BANKS, (EIGHT_ROWS,))
    for row, col in product(*map(range, shape)):
        address = row * span + col * itemsize
        assert swizzle.offset(row, col) * itemsize == address ^ (address >> 7) % (span // 16) << 4


@pytest.mark.parametrize("row", one_in(11, [row for row in MMAS if row.unit == "warp"]), ids=lambda row: row.name)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("by_instruction", [False, True])
def test_moves_fill_each_register_with_its_element(row, transposed, by_instruction):
    itemsize, instructions = row.dtype.itemsize, matrix_copies(TARGETS["sm_80"], stores=False)
    for operand in (row.a, row.b):
        fragment = operand.tile(2, along="col", by="reg").tile(2, along="row", by="reg")
        fragment = fragment.transpose() if transposed else fragment
        moves, filled = (
            plan(fragment, itemsize, 16 // itemsize, instructions if by_instruction and not row.builtin else ()),
            set(),
        )
        for lane, move, element in product(range(fragment.size("lane")), range(moves.count), range(moves.elements)):
            source, along = lane, element
            if moves.instruction:
                source, half = moves.instruction.registers(lane=lane, reg=element * itemsize // 2)
                along = (half * 2 + element * itemsize % 2) // itemsize
            top, left = moves.address(lane=source, move=move)
            (reg,) = moves.registers(element=element, move=move)
            assert fragment(lane=lane, reg=reg) == (top, left + along)
            filled.add(reg)
        assert len(filled) == fragment.size("reg")


@given(st.sampled_from(MMAS), st.tuples(*[st.integers(1, 3)] * 4), st.data())
def test_a_partition_and_its_owner_agree(row, counts, data):
    partition = Partition(row.c, counts[:2], counts[2:])
    assert partition.threads * partition.registers == partition.shape[0] * partition.shape[1]
    element = tuple(data.draw(st.integers(0, size - 1)) for size in partition.shape)
    thread, register = partition.owner(*element)
    assert thread < partition.threads
    assert register < partition.registers
    assert partition.element(thread, register) == element
