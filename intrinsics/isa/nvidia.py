"""NVIDIA's instructions, after the PTX manual's sections on matrix fragments."""

from ..layout.bits import BitLayout, cols, lane_map, rows
from .dtypes import BF16, E4M3, E5M2, FP16, FP32, INT8, INT32, TF32, DType
from .rows import MatrixCopy, Mma

_PRODUCTS = (FP16, FP32), (FP16, FP16), (BF16, FP32), (TF32, FP32), (INT8, INT32), (E4M3, FP32), (E5M2, FP32)
_FP8 = E4M3, E5M2


def _core(itemsize: int) -> BitLayout:
    """8 rows of 16 bytes, of which every fragment is made: four lanes share a row, 32 bits each."""
    word = 4 // itemsize
    return lane_map(reg=cols(word), lane=cols(4 * word, word) + rows(8))


_C = _core(2).tile(2, along="row", by="reg")


def _mma_sync(dtype: DType, accum: DType) -> Mma:
    k, core = 32 // dtype.itemsize, _core(dtype.itemsize)
    return Mma(
        name=f"mma.sync.m16n8k{k}.{dtype.spelling}.{accum.spelling}",
        needs=frozenset({"mma", "fp8"} if dtype in _FP8 else {"mma"}),
        unit="warp",
        shape=(16, 8, k),
        dtype=dtype,
        b_dtype=dtype,
        accum=accum,
        a=core.tile(2, along="row", by="reg").tile(2, along="col", by="reg"),
        b=core.tile(2, along="col", by="reg"),
        c=_C,
        truncates=dtype in _FP8,
    )


def _wgmma(dtype: DType, accum: DType) -> Mma:
    k = 32 // dtype.itemsize
    return Mma(
        name=f"wgmma.m64k{k}.{dtype.spelling}.{accum.spelling}",
        needs=frozenset({"wgmma"}),
        unit="warpgroup",
        shape=(64, 8, k),
        dtype=dtype,
        b_dtype=dtype,
        accum=accum,
        a=None,
        b=None,
        c=_C.tile(4, along="row", by="warp"),
        widths=(8, 16, 24, *range(32, 257, 16 if dtype is INT8 else 8)),
        transposes=dtype.itemsize == 2,
        truncates=dtype in _FP8,
    )


def _tcgen05(dtype: DType, accum: DType) -> Mma:
    """A row of C is a lane of tensor memory, and tcgen05.ld's 32x32b shape gives each thread one lane."""
    k = 32 // dtype.itemsize
    return Mma(
        name=f"tcgen05.m128k{k}.{dtype.spelling}.{accum.spelling}",
        needs=frozenset({"tcgen05"}),
        unit="tmem",
        shape=(128, 16, k),
        dtype=dtype,
        b_dtype=dtype,
        accum=accum,
        a=None,
        b=None,
        c=lane_map(reg=cols(16), lane=rows(32), warp=rows(128, 32)),
        widths=tuple(range(16, 257, 16)),
        transposes=dtype is not TF32,  # That needs a swizzle of its own.
    )


def _matrix_copy(name: str, count: int, transposed: bool) -> MatrixCopy:
    return MatrixCopy(
        name=f"{name}.x{count}{'.trans' if transposed else ''}",
        needs=frozenset({name}),
        stores=name == "stmatrix",
        count=count,
        transposed=transposed,
        registers=(_core(2).transpose() if transposed else _core(2)).tile(count, along="row", by="reg"),
    )


MMAS = tuple(row(dtype, accum) for row in (_mma_sync, _wgmma) for dtype, accum in _PRODUCTS)
MMAS += tuple(_tcgen05(dtype, accum) for dtype, accum in _PRODUCTS if accum is not FP16)
COPIES = tuple(
    _matrix_copy(name, count, transposed)
    for name in ("ldmatrix", "stmatrix")
    for count in (4, 2, 1)
    for transposed in (False, True)
)
