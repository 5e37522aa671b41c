"""x @ weight.T for any M, in one Hopper kernel: it multiplies only the rows that exist, and clusters split K."""

import tilelang.language as T
import torch

import tl_ext
from tl_ext.intrinsics import ClusterReduction, WarpgroupEmitter

BF16 = "bfloat16"


def split_k(N, K, ranks=4):
    emitter = WarpgroupEmitter(BF16, "float32", tile=(32, 64, 128), warps=(1, 4), swap_operands=True, target="sm_90a")
    M, steps = T.dynamic("M"), T.ceildiv(K, 128 * ranks)

    @T.prim_func
    def main(X: T.Tensor((M, K), BF16), W: T.Tensor((N, K), BF16), Y: T.Tensor((M, N), BF16)):
        with T.ClusterKernel(ranks, T.ceildiv(N, 64), T.ceildiv(M, 32), cluster_dims=ranks, threads=128) as blocks:
            rank, col, row = blocks
            reduction = ClusterReduction(emitter, ranks)
            x_tile, w_tile = T.alloc_shared(emitter.a_shape, BF16), T.alloc_shared(emitter.b_shape, BF16)
            acc = emitter.alloc_acc()
            rows = T.ceildiv(T.min(M - row * 32, 32), 8) * 8
            T.clear(acc)
            T.pdl_sync()  # A cluster kernel may start before the one ahead of it has ended.
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(X[row * 32, (rank * steps + k) * 128], x_tile)
                T.copy(W[col * 64, (rank * steps + k) * 128], w_tile)
                for narrow in emitter.at_width(rows):
                    narrow.mma(x_tile, w_tile, acc)
                    narrow.wait(acc)
            first, own = reduction.reduce(acc, w_tile, rows)
            emitter.stmatrix(acc, Y[row * 32 + first, col * 64], rows=own)

    return main


if __name__ == "__main__":
    kernel = tl_ext.compile(split_k(200, 1024))
    print(kernel.get_kernel_source())
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
    run = kernel if device == "cuda" else kernel.emulate
    for m in (1, 20, 75):
        x, w = (torch.randint(-2, 3, (rows, 1024), device=device).bfloat16() for rows in (m, 200))
        run(x, w, y := torch.full((m, 200), torch.nan, device=device).bfloat16())
        assert torch.equal(y, (x.double() @ w.double().T).bfloat16())
    print(f"On {device}, the result equals torch's.")
