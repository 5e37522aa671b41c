"""Kernels as a user would write them on the emitters. Each computes A @ B.T, or says what else."""

import fused_epilogue
import own_kernel
import tilelang.language as T

from tl_ext.intrinsics import WarpEmitter, WarpgroupEmitter

M, N, K = 200, 328, 256
F16 = "float16"


def emitter_for(kind, target, tile=(64, 64, 32), **options):
    if kind == "warp":
        return WarpEmitter(F16, "float32", tile=tile, warps=(2, 2), target=target, **options)
    return WarpgroupEmitter(F16, "float32", tile=tile, warps=(4, 1), target=target, **options)


@T.macro
def multiply(emitter, a_tile, b_tile, acc):
    if isinstance(emitter, WarpEmitter):
        a, b = emitter.alloc_a(), emitter.alloc_b()
        for step in T.serial(emitter.k_steps):
            emitter.ldmatrix_a(a, a_tile, step)
            emitter.ldmatrix_b(b, b_tile, step)
            emitter.mma(a, b, acc)
    else:
        emitter.mma(a_tile, b_tile, acc)
        emitter.wait(acc)


def sliced(kind, target, *, annotate=True):
    """A's stage holds two tiles side by side, and B's four, of which a block uses the lower two."""
    emitter = emitter_for(kind, target)

    @T.prim_func
    def main(A: T.Tensor((M, K), F16), B: T.Tensor((N, K), F16), C: T.Tensor((M, N), F16)):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=emitter.threads) as (col, row):
            a_tiles, b_tiles = T.alloc_shared((2, 64, 64), F16), T.alloc_shared((128, 64), F16)
            if annotate:
                T.annotate_layout({a_tiles: emitter.swizzle_a(a_tiles), b_tiles: emitter.swizzle_b(b_tiles)})
            acc = emitter.alloc_acc()
            T.clear(acc)
            for k in T.serial(K // 64):
                T.copy(A[row * 64 : row * 64 + 64, k * 64 : k * 64 + 64], a_tiles[k % 2, :, :])
                T.copy(B[col * 64 : col * 64 + 64, k * 64 : k * 64 + 64], b_tiles[64:, :])
                for half in T.serial(2):
                    start = half * 32
                    a_slice = a_tiles[k % 2, :, start : start + 32]
                    multiply(emitter, a_slice, b_tiles[64:, start : start + 32], acc)
            emitter.stmatrix(acc, C[row * 64 : row * 64 + 64, col * 64 : col * 64 + 64])

    return main


def pipelined(kind, target, finish, *, out=F16, c_shape=(M, N), **options):
    """On T.Pipelined, with `finish(emitter, acc, C, row, col)` as its epilogue."""
    emitter = emitter_for(kind, target, **options)
    down, across, *block = emitter.b_shape
    b_shape = (-(-N * down // 64), K * across // 32, *block)

    @T.prim_func
    def main(A: T.Tensor((M, K), F16), B: T.Tensor(b_shape, F16), C: T.Tensor(c_shape, out)):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=emitter.threads) as (col, row):
            a_tile, b_tile = T.alloc_shared(emitter.a_shape, F16), T.alloc_shared(emitter.b_shape, F16)
            T.annotate_layout({a_tile: emitter.swizzle_a(a_tile), b_tile: emitter.swizzle_b(b_tile)})
            acc = emitter.alloc_acc()
            T.clear(acc)
            for k in T.Pipelined(K // 32, num_stages=3):
                T.copy(A[row * 64, k * 32], a_tile)
                T.copy(B[(col * down, k * across, *[0] * len(block))], b_tile)
                multiply(emitter, a_tile, b_tile, acc)
            finish(emitter, acc, C, row * 64, col * 64)

    return main


def plainly(emitter, acc, C, row, col):
    emitter.stmatrix(acc, C[row, col])


@T.macro
def through_shared(emitter, acc, C, row, col):
    c_tile = T.alloc_shared((64, 64), C.dtype)
    emitter.stmatrix(acc, c_tile)
    T.copy(c_tile, C[row, col])


@T.macro
def as_a_fragment(emitter, acc, C, row, col):
    """Adds row - 2 col with TileLang's own loops, which must agree with the emitter on who holds what."""
    for i, j in T.Parallel(64, 64):
        acc[i, j] += (row + i) - 2 * (col + j)
    T.copy(acc, C[row, col])


def by_position(emitter, acc, C, row, col):
    """Adds row - 2 col."""
    emitter.stmatrix(acc, C[row, col], epilogue=lambda value, m, n: value + (m - 2 * n))


@T.macro
def clamp(value):
    """A macro with statements."""
    result = T.alloc_var("float32", init=value)
    if value > 20:
        result = 20.0
    return T.max(result, -20)


def clamped(emitter, acc, C, row, col):
    emitter.stmatrix(acc, C[row, col], epilogue=clamp)


def into_a_batch(emitter, acc, C, row, col):
    emitter.stmatrix(acc, C[1, row, col])


def off_by_three(emitter, acc, C, row, col):
    """Into C[:, 3:], where no vector is aligned."""
    emitter.stmatrix(acc, C[row, col + 3])


def from_global(target):
    """No shared tiles, and an M that is known only at the call."""
    emitter, rows = emitter_for("warp", target), T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, K), F16), B: T.Tensor((N, K), F16), C: T.Tensor((rows, N), F16)):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(rows, 64), threads=emitter.threads) as (col, row):
            a, b, acc = emitter.alloc_a(), emitter.alloc_b(), emitter.alloc_acc()
            T.clear(acc)
            for k in T.serial(K // 32):
                for step in T.serial(emitter.k_steps):
                    emitter.ldmatrix_a(a, A[row * 64, k * 32], step)
                    emitter.ldmatrix_b(b, B[col * 64, k * 32], step)
                    emitter.mma(a, b, acc)
            emitter.stmatrix(acc, C[row * 64, col * 64])

    return main


KINDS = [("warp", "sm_80"), ("warp", "sm_90a"), ("warpgroup", "sm_90a"), ("warp", "gfx942"), ("warp", "gfx1100")]

KERNELS = {
    "sliced": sliced,
    "sliced, no layouts": lambda kind, target: sliced(kind, target, annotate=False),
    "shuffled": lambda kind, target: pipelined(kind, target, plainly, b_preshuffle=True),
    "through shared": lambda kind, target: pipelined(kind, target, through_shared),
    "as a fragment": lambda kind, target: pipelined(kind, target, as_a_fragment, out="float32"),
    "by position": lambda kind, target: pipelined(kind, target, by_position),
    "clamped": lambda kind, target: pipelined(kind, target, clamped, out="int8"),
    "into a batch": lambda kind, target: pipelined(kind, target, into_a_batch, c_shape=(3, M, N)),
    "off by three": lambda kind, target: pipelined(kind, target, off_by_three, c_shape=(M, N + 8)),
}
CASES = [(name, kind, target) for name in KERNELS for kind, target in KINDS]
CASES += [
    (name, "warp", target) for name in ("example", "from global") for target in ("sm_80", "sm_90a", "gfx942", "gfx1100")
]
CASES += [("fused example", "warpgroup", "sm_90a")]
KERNELS |= {
    "example": lambda kind, target: own_kernel.matmul(M, N, K, target),
    "from global": lambda kind, target: from_global(target),
    "fused example": lambda kind, target: fused_epilogue.linear_relu(M, N, K),
}
