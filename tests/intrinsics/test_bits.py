"""The algebra of bit layouts, against brute force."""

from functools import reduce
from itertools import product
from operator import xor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tl_ext.intrinsics.layout.bits import BitLayout, cols, lane_map, rank, rows

POINTS = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=3)
ANY = st.builds(lambda lane, reg: lane_map(lane=lane, reg=reg), POINTS, POINTS)


@st.composite
def bijections(draw):
    """Of 8 lanes and 4 registers onto a 4 by 8 matrix: unit bases, shuffled and then mixed."""
    bases = draw(st.permutations(rows(4) + cols(8)))
    for i, j in draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=6)):
        if i != j:
            bases[i] = tuple(map(xor, bases[i], bases[j]))
    return lane_map(lane=bases[:3], reg=bases[3:])


def inputs(layout):
    return [{"lane": lane, "reg": reg} for lane, reg in product(range(layout.size("lane")), range(layout.size("reg")))]


@given(ANY)
def test_an_input_reaches_the_xor_of_its_bits(layout):
    for at in inputs(layout):
        hit = [p for name, bases in layout.bases.items() for bit, p in enumerate(bases) if at[name] >> bit & 1]
        assert layout(**at) == tuple(reduce(xor, (p[axis] for p in hit), 0) for axis in (0, 1))


@given(bijections())
def test_tensors_evaluate_as_ints_do(layout):
    row, col = layout(lane=torch.arange(8)[:, None], reg=torch.arange(4))
    points = torch.stack(torch.broadcast_tensors(row, col, torch.zeros(8, 4))[:2], -1).flatten(0, 1)
    assert points.tolist() == [list(layout(**at)) for at in inputs(layout)]


@given(bijections())
def test_invert_undoes(layout):
    inverse = layout.invert()
    for at in inputs(layout):
        row, col = layout(**at)
        assert inverse(row=row, col=col) == (at["lane"], at["reg"])
    assert inverse.invert() == layout


@given(bijections(), bijections())
def test_compose_applies_one_after_the_other(first, second):
    composed = second.invert().compose(first)
    for at in inputs(first):
        lane, reg = composed(**at)
        assert second(lane=lane, reg=reg) == first(**at)


@given(bijections(), st.sampled_from([1, 2, 8]), st.sampled_from([0, 1]))
def test_tile_lays_copies_side_by_side(layout, count, axis):
    tiled = layout.tile(count, along=layout.outputs[axis], by="reg")
    for at, copy in product(inputs(layout), range(count)):
        expected = list(layout(**at))
        expected[axis] += copy * layout.shape[axis]
        assert list(tiled(lane=at["lane"], reg=copy * 4 + at["reg"])) == expected


@given(st.lists(st.integers(0, 63), max_size=6))
def test_rank_counts_the_span(vectors):
    span = reduce(lambda known, vector: known | {vector ^ other for other in known}, vectors, {0})
    assert 1 << rank(vectors) == len(span)


def test_a_duplicated_lane_inverts_to_the_first_holder():
    assert lane_map(lane=[(1, 0), (0, 0)], reg=[(0, 1)]).invert()(row=1, col=1) == (1, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lane_map(lane=[(2, 0)]).invert(), "no input reaches"),
        (lambda: lane_map(lane=rows(2)).tile(3, along="row", by="reg"), "powers of two"),
        (lambda: lane_map(row=rows(2)).compose(lane_map(lane=rows(4))), "past its extent"),
        (lambda: BitLayout.of(("offset",), lane=[(1, 2)]), "one coordinate"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
