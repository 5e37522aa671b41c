"""Times a plain T.gemm matmul in fp16 before and after PreshuffleOperand, at M = 16. It needs a GPU."""

from functools import partial

import tilelang.language as T
import torch

import tl_ext
from tl_ext.bench.race import copies, race
from tl_ext.bench.reference import compare
from tl_ext.intrinsics.isa.dtypes import FP16, FP32
from tl_ext.passes import PreshuffleOperand, shuffle_argument

SHAPES = [(16, 4096, 4096), (16, 28672, 4096), (16, 4096, 14336)]


def matmul(M, N, K, m=16, n=32, k=256):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=128) as (col, row):
            a_tile, b_tile = T.alloc_shared((m, k), "float16"), T.alloc_shared((n, k), "float16")
            acc = T.alloc_fragment((m, n), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=4):
                T.copy(A[row * m, step * k], a_tile)
                T.copy(B[col * n, step * k], b_tile)
                T.gemm(a_tile, b_tile, acc, transpose_B=True)
            T.copy(acc, C[row * m, col * n])

    return main


def programs(shape, target=None):
    plain = matmul(*shape)
    return {"plain": plain, "preshuffled": PreshuffleOperand("B", target=target)(plain)}


def entrants(shape):
    m, n, k = shape
    a, b = (torch.randn(rows, k, device="cuda").half() for rows in (m, n))
    found = {}
    for name, program in programs(shape).items():
        kernel, c = tl_ext.compile(program), a.new_full((m, n), torch.nan)
        weight = b if name == "plain" else shuffle_argument(program, "B", b)
        kernel(a, weight, c)
        verdict = compare(c, a, b.T, FP16, FP32)
        assert not verdict.wrong, f"{name}: {verdict}"
        found[name] = [partial(kernel, a, copy, c) for copy in copies(weight)]
    return found


if __name__ == "__main__":
    for shape in SHAPES:
        print("x".join(map(str, shape)))
        for name, time in race(entrants(shape)).items():
            print(f"  {name}: {time:.1f} us")
