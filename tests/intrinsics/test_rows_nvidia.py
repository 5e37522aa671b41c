"""NVIDIA's rows, against the `tensor-layouts` package's statement of the same maps."""

from dataclasses import replace
from itertools import product

import pytest

from tl_ext.intrinsics.isa import nvidia
from tl_ext.intrinsics.layout.bits import cols, lane_map

atoms = pytest.importorskip("tensor_layouts.atoms_nv")

ATOMS = {
    "mma.sync.m16n8k16.fp16.fp32": "SM80_16x8x16_F32F16F16F32_TN",
    "mma.sync.m16n8k16.fp16.fp16": "SM80_16x8x16_F16F16F16F16_TN",
    "mma.sync.m16n8k16.bf16.fp32": "SM80_16x8x16_F32BF16BF16F32_TN",
    "mma.sync.m16n8k8.tf32.fp32": "SM80_16x8x8_F32TF32TF32F32_TN",
    "mma.sync.m16n8k32.int8.int32": "SM80_16x8x32_S32S8S8S32_TN",
    "mma.sync.m16n8k32.e4m3.fp32": "SM89_16x8x32_F32E4M3E4M3F32_TN",
    "mma.sync.m16n8k32.e5m2.fp32": "SM89_16x8x32_F32E5M2E5M2F32_TN",
}


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def assert_same(ours, theirs):
    """Theirs gives an offset in a column-major matrix."""
    for thread, reg in product(range(32 * ours.size("warp")), range(ours.size("reg"))):
        col, row = divmod(theirs(thread, reg), ours.shape[0])
        assert ours(warp=thread // 32, lane=thread % 32, reg=reg) == (row, col)


@each([row for row in nvidia.MMAS if row.unit == "warp"])
def test_mma_sync(row):
    atom = getattr(atoms, ATOMS[row.name])
    assert row.shape == atom.shape_mnk
    for ours, theirs in [(row.a, atom.a_layout), (row.b, atom.b_layout), (row.c, atom.c_layout)]:
        assert_same(ours, theirs)


@each([row for row in nvidia.MMAS if row.unit == "warpgroup"])
def test_wgmma(row):
    assert_same(row.c.tile(4, along="col", by="reg"), atoms.gmma_c_layout(32))


@each([row for row in nvidia.MMAS if row.unit == "tmem"])
def test_tcgen05(row):
    """With M = 128, row m is lane m of tensor memory, and the 32x32b shape gives lane m to thread m."""
    assert_same(row.c, lambda thread, reg: reg * 128 + thread)


@each(nvidia.COPIES)
def test_matrix_copy(row):
    size = f"U16x{2 * row.count}" if row.transposed else f"U32x{row.count}"
    kind = "T" if row.transposed else "N"
    atom = getattr(atoms, f"SM90_{size}_STSM_{kind}" if row.stores else f"SM75_{size}_LDSM_{kind}")
    bits = atom.src_layout_bits if row.stores else atom.dst_layout_bits
    for lane, reg in product(range(32), range(2 * row.count)):
        assert row.registers(lane=lane, reg=reg) == divmod(bits(lane, 16 * reg) // 16, 8)


MMA = nvidia.MMAS[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (16, 8, 32)}, "spans"),
        ({"a": None}, "needs a map of A"),
        ({"b": lane_map(lane=[(0, 0), *MMA.b.bases["lane"][1:]], reg=MMA.b.bases["reg"])}, "misses elements"),
        ({"b": lane_map(lane=MMA.b.bases["lane"][1:], reg=cols(16))}, "16 lanes"),
        ({"c": lane_map(lane=MMA.c.bases["lane"], reg=[*MMA.c.bases["reg"], (0, 0)])}, "twice"),
        ({"widths": (12,)}, "multiples of 8"),
    ],
)
def test_a_row_that_contradicts_itself_cannot_be_made(change, message):
    with pytest.raises(ValueError, match=message):
        replace(MMA, **change)
