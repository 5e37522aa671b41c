"""A matmul of your own on `WarpEmitter`. It is right on every target, for any M, N and K."""

import tilelang.language as T
import torch

import tl_ext
from tl_ext.intrinsics import WarpEmitter


def matmul(M, N, K, target=None):
    emitter = WarpEmitter("float16", "float32", tile=(64, 64, 32), warps=(2, 2), target=target)

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=emitter.threads) as (col, row):
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            T.annotate_layout({a_tile: emitter.swizzle_a(a_tile), b_tile: emitter.swizzle_b(b_tile)})
            a, b, acc = emitter.alloc_a(), emitter.alloc_b(), emitter.alloc_acc()
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=2):
                T.copy(A[row * 64, k * 32], a_tile)
                T.copy(B[col * 64, k * 32], b_tile)
                for step in T.serial(emitter.k_steps):
                    emitter.ldmatrix_a(a, a_tile, step)
                    emitter.ldmatrix_b(b, b_tile, step)
                    emitter.mma(a, b, acc)
            emitter.stmatrix(acc, C[row * 64, col * 64])

    return main


if __name__ == "__main__":
    device, target = ("cuda", None) if torch.cuda.is_available() else ("cpu", "sm_80")
    kernel = tl_ext.compile(matmul(200, 328, 256, target))
    print(kernel.get_kernel_source())
    a, b = (torch.randint(-2, 3, (rows, 256), device=device).half() for rows in (200, 328))
    run = kernel if device == "cuda" else kernel.emulate
    run(a, b, c := torch.full((200, 328), torch.nan, device=device).half())
    assert torch.equal(c.double(), a.double() @ b.double().T)
    print(f"On {device}, the result equals torch's.")
