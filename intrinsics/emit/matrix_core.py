"""The interface of TileLang's MFMA emitters, on `WarpEmitter`, so that a kernel moves over by changing its imports."""

import warnings
from collections.abc import Sequence

import tilelang.language as T

from ..device import gpu_arch
from ..isa import find_mma, mmas_on
from ..isa.dtypes import DType, as_dtype
from ..isa.rows import Mma
from ..isa.targets import Target, target_named
from ..layout.banks import VECTOR_BYTES, Access
from ..layout.bits import cols, rows
from ..layout.preshuffle import Preshuffle
from ..layout.swizzle import row_major_copy, solve
from ._tilelang import Buffer, Expr, constant, enclosing_architecture, is_buffer, itemsize, unpack
from .emitter import positive_ints
from .operand import Operand, tile_layout
from .view import View
from .warp import WarpEmitter

_DEPTHS = {1: 32, 2: 16, 4: 4}
"""TileLang's K of an instruction, by the size of an element."""


def _cdna(target: object) -> Target:
    """From a name or a TVM target. None is the enclosing target or the GPU, if that is AMD's, and else gfx942."""
    if target is None:
        target = next(
            (name for name in (enclosing_architecture(), gpu_arch()) if str(name).startswith("gfx")), "gfx942"
        )
    found = target_named(target if isinstance(target, str) else enclosing_architecture(target) or target)
    if found.warp_size != MatrixCoreIntrinEmitter.WARP_SIZE:
        raise ValueError(f"target={found.name!r} has no MFMA; WarpEmitter serves every target")
    return found


def make_mfma_swizzle_layout(shared_buffer: Buffer, vecSize: int = 8, target: object = None) -> T.Layout:
    """A layout under which MFMA's operands load without bank conflicts. It keeps 16 bytes whole at any `vecSize`."""
    region = unpack(shared_buffer)
    if region is None or not region.buffer.scope().startswith("shared") or len(region.buffer.shape) < 2:
        raise TypeError(f"a swizzle is for a shared buffer of at least 2 axes, not for {shared_buffer!r}")
    positive_ints((vecSize,), 1, "vecSize")
    chosen, size, shape = _cdna(target), itemsize(region.buffer), tuple(map(int, region.buffer.shape))
    writer = row_major_copy(shape[-1], size, chosen.warp_size, writes=True)
    readers = (Access((*rows(16), *cols(4 * run // size, run // size)), run) for run in (VECTOR_BYTES, 8))
    return tile_layout(shape, solve((shape[-2], shape[-1]), size, chosen.banks, (writer, *readers)))


class _BlockedView(View):
    """A matrix as a 4-D buffer of blocks."""

    def index(self, at: Sequence[Expr], step: Expr = 0) -> tuple[Expr, ...]:
        (row, col), (*_, height, width) = at, self.shape
        return super().index((row // height, col // width, row % height, col % width), step)


class MatrixCoreIntrinEmitter:
    """The caller allocates the registers, as local arrays of these sizes.

    A: `warp_rows * k_pack * local_size_a`. B: `warp_cols * k_pack * local_size_b`. C: `warp_rows *
    warp_cols * local_size_out`. Step `ki` covers `k_pack * micro_size_k` of K.
    """

    WARP_SIZE = 64

    def __init__(
        self,
        a_dtype: object = "float16",
        b_dtype: object = "float16",
        accum_dtype: object = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        k_pack: int | None = None,
        is_m_first: bool | None = False,
        b_preshuffle: bool | None = False,
        thread_var: Expr | None = None,
        target: object = None,
        mfma_shape: tuple[int, int, int] | None = None,
    ) -> None:
        _only("reduce_k", reduce_k, 1)
        _only("num_elems_per_byte", num_elems_per_byte, 1)
        _only("is_m_first", is_m_first or False, False)
        if b_preshuffle and not isinstance(self, MatrixCorePreshuffleIntrinEmitter):
            raise ValueError("b_preshuffle=True needs MatrixCorePreshuffleIntrinEmitter")
        self.a_dtype, self.b_dtype, self.accum_dtype = a_dtype, b_dtype, accum_dtype
        self.a_transposed, self.b_transposed, self.b_preshuffle = a_transposed, b_transposed, bool(b_preshuffle)
        self.block_row_warps, self.block_col_warps = block_row_warps, block_col_warps
        self.warp_row_tiles, self.warp_col_tiles, self.chunk = warp_row_tiles, warp_col_tiles, chunk
        self.reduce_k, self.num_elems_per_byte, self.is_m_first = 1, 1, False
        self.thread_var, self.target, chosen = thread_var, target, _cdna(target)
        a, b, accum = map(as_dtype, (a_dtype, b_dtype, accum_dtype))

        m, n, k = positive_ints(mfma_shape or (16, 16, _DEPTHS[a.itemsize]), 3, "mfma_shape")
        (self.k_pack,) = positive_ints((1 if k_pack is None else k_pack,), 1, "k_pack")
        if "cdna4" in chosen.features and (a.itemsize, m, k, self.k_pack) == (2, 16, 16, 2):
            warnings.warn("on gfx950, k_pack=2 of 16-bit inputs becomes one instruction of twice the K", stacklevel=2)
            k, self.k_pack = 32, 1
        self.M_DIM, self.N_DIM, self.k_dim = self.micro_size_x, self.micro_size_y, self.micro_size_k = m, n, k
        self.local_size_a, self.local_size_b = m * k // self.WARP_SIZE, n * k // self.WARP_SIZE
        self.local_size_out = m * n // self.WARP_SIZE
        self.warp_rows, self.warp_cols = warp_row_tiles // m, warp_col_tiles // n

        row, step = _row(chosen, a, b, accum, (m, n, k), exact=mfma_shape is not None), k * self.k_pack
        for name, extent in (("warp_row_tiles", warp_row_tiles), ("warp_col_tiles", warp_col_tiles)):
            if extent % m:
                raise ValueError(f"{name} must be a multiple of {m}, not {extent}")
        self._emitter = WarpEmitter(
            a,
            accum,
            tile=(block_row_warps * warp_row_tiles, block_col_warps * warp_col_tiles, step),
            warps=(block_row_warps, block_col_warps),
            target=chosen,
            a_transposed=a_transposed,
            b_transposed=b_transposed,
            k_pack=step // row.shape[2],
            b_preshuffle=self.b_preshuffle and Preshuffle(n, step, b_transposed),
            instruction=row.name,
        )
        self.threads = self._emitter.threads

    def ldmatrix_a(self, A_local_buf: Buffer, A_shared_buf: object, ki: Expr, rk: Expr = 0) -> None:
        self._load(self._emitter.a, A_local_buf, A_shared_buf, 0, ki, rk)

    def ldmatrix_b(self, B_local_buf: Buffer, B_shared_buf: object, ki: Expr, rk: Expr = 0) -> None:
        self._load(self._emitter.b, B_local_buf, B_shared_buf, 0, ki, rk)

    def mfma(self, A_local_buf: Buffer, B_local_buf: Buffer, C_local_buf: Buffer, k_inner: Expr = 0) -> None:
        """`k_inner` has no effect on local arrays, as in TileLang."""
        self._check_operand(self._emitter.a, A_local_buf)
        self._check_operand(self._emitter.b, B_local_buf)
        self._check_sums(C_local_buf)
        self._emitter._multiply((A_local_buf, 0), (B_local_buf, 0), C_local_buf)

    def stmatrix(self, C_local_buf: Buffer, C_buf: object, pid_m: Expr = None, pid_n: Expr = None) -> None:
        """Into a shared tile, 2-D or of blocks, or with `pid_m` and `pid_n` into that tile of a global tensor."""
        self._check_sums(C_local_buf)
        if (pid_m is None) != (pid_n is None):
            raise ValueError("give both pid_m and pid_n, or neither")
        m, n, _ = self._emitter.tile
        if pid_m is not None:
            out = _moved(C_buf, (pid_m * m, pid_n * n), (m, n), "C_buf")
        elif (region := unpack(C_buf)) and len(region.origin) == 4:
            blocks = View.of(C_buf, (m // self.M_DIM, n // self.N_DIM, self.M_DIM, self.N_DIM), "C_buf")
            if not blocks.is_shared:
                raise ValueError("a C_buf of 4 axes must be in shared memory")
            out = _BlockedView(blocks.buffer, blocks.origin, blocks.shape)
        else:
            out = _moved(C_buf, (0, 0), (m, n), "C_buf")
        self._emitter.epilogue(out.itemsize).store(C_local_buf, out)

    def _load(self, operand: Operand, registers: Buffer, source: object, mn: Expr, ki: Expr, rk: Expr) -> None:
        _only("rk", constant(rk), 0)
        self._check_operand(operand, registers)
        tile = _moved(source, operand.corner(mn, ki), operand.shape, f"the tile of {operand.name}")
        self._emitter._load_step(operand, registers, operand.view(tile), 0)

    def _check_operand(self, operand: Operand, registers: Buffer) -> None:
        _check_array(registers, f"{operand.name}_local_buf", self._emitter.elements(operand), operand.dtype)

    def _check_sums(self, registers: Buffer) -> None:
        _check_array(registers, "C_local_buf", self._emitter.partition.registers, self._emitter.instruction.accum)
        if self.thread_var is not None and not T.get_thread_binding().same_as(self.thread_var):
            raise ValueError("thread_var is supported only as None or T.get_thread_binding()")
        self._emitter._check_threads()


class MatrixCorePreshuffleIntrinEmitter(MatrixCoreIntrinEmitter):
    """With `b_preshuffle`, B is `shuffle_weight(B, (16, micro_size_k), k_pack, b_transposed)`, or a tile of that."""

    def __init__(
        self,
        a_dtype: object = "float16",
        b_dtype: object = "float16",
        accum_dtype: object = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        k_pack: int | None = None,
        is_m_first: bool | None = False,
        a_preshuffle: bool | None = False,
        b_preshuffle: bool | None = False,
        thread_var: Expr | None = None,
        target: object = None,
        mfma_shape: tuple[int, int, int] | None = None,
    ) -> None:
        _only("a_preshuffle", a_preshuffle or False, False)
        self.a_preshuffle = False
        operands = a_dtype, b_dtype, accum_dtype, a_transposed, b_transposed
        sizes = block_row_warps, block_col_warps, warp_row_tiles, warp_col_tiles, chunk, reduce_k, num_elems_per_byte
        super().__init__(*operands, *sizes, k_pack, is_m_first, b_preshuffle, thread_var, target, mfma_shape)

    def ldmatrix_a(
        self, A_local_buf: Buffer, A_buf: object, ki: Expr, rk: Expr = 0, pid_m: Expr = None, pid_n: Expr = None
    ) -> None:
        """With `pid_m`, a global `A_buf` is the whole tensor, and `ki` counts from the start of its K."""
        self._load(self._emitter.a, A_local_buf, A_buf, _tile_number(A_buf, pid_m), ki, rk)

    def ldmatrix_b(
        self, B_local_buf: Buffer, B_buf: object, ki: Expr, rk: Expr = 0, pid_m: Expr = None, pid_n: Expr = None
    ) -> None:
        """With `pid_n`, a global `B_buf` is the whole tensor, and `ki` counts from the start of its K."""
        self._load(self._emitter.b, B_local_buf, B_buf, _tile_number(B_buf, pid_n), ki, rk)


def _row(target: Target, a: DType, b: DType, accum: DType, shape: tuple[int, int, int], *, exact: bool) -> Mma:
    """The instruction of this shape. Unless `exact`, it may be shallower: gfx90a makes int8's K of 32 from two."""
    find_mma(target, "warp", a, accum)
    usable = [row for row in mmas_on(target, "warp") if (row.dtype, row.b_dtype, row.accum) == (a, b, accum)]
    if not usable:
        raise ValueError(f"{target} cannot multiply a_dtype={a} by b_dtype={b}")
    for row in usable:
        if row.shape == shape or (not exact and row.shape[:2] == shape[:2] and shape[2] % row.shape[2] == 0):
            return row
    raise ValueError(f"mfma_shape={shape} is not supported here; use {' or '.join(str(row.shape) for row in usable)}")


def _only(name: str, value: object, supported: object) -> None:
    if value != supported:
        raise ValueError(f"{name} is supported only as {supported}, not as {value}")


def _tile_number(source: object, pid: Expr) -> Expr:
    region = unpack(source)
    return pid if pid is not None and region and region.buffer.scope() == "global" else 0


def _moved(source: object, offset: Sequence[Expr], shape: Sequence[int], what: str) -> View:
    """The tile that lies at an offset from the start of a buffer or a slice."""
    region = unpack(source)
    if region is None or len(region.origin) < len(shape):
        raise ValueError(f"{what} must be a buffer of at least {len(shape)} axes, or a slice of one, not {source!r}")
    start, room = View(region.buffer, tuple(region.origin), tuple(shape)), (region.extents or ())[-len(shape) :]
    spare = (constant(r - o - s) or 0 for r, o, s in zip(room, offset, shape, strict=False))
    if not is_buffer(source) and any(each < 0 for each in spare):
        raise ValueError(f"{what} is a slice of {room}, which does not hold {tuple(shape)} from {tuple(offset)} on")
    return View.of(start.part(offset, shape), shape, what)


def _check_array(registers: Buffer, name: str, size: int, dtype: DType) -> None:
    if not is_buffer(registers) or registers.scope() != "local" or len(registers.shape) != 1:
        raise TypeError(f"{name} must come from T.alloc_local, with one axis, not be {registers!r}")
    if int(registers.shape[0]) < size or as_dtype(str(registers.dtype)).storage != dtype.storage:
        raise ValueError(f"{name} must hold {size} of {dtype.storage}, not {registers.shape[0]} of {registers.dtype}")
