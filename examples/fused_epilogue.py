"""relu(x @ weight.T + bias) in one Hopper kernel: wgmma, then the bias and relu on the way out through stmatrix."""

import tilelang.language as T
import torch

import tl_ext
from tl_ext.intrinsics import WarpgroupEmitter

BF16 = "bfloat16"


@T.macro
def bias_relu(value, bias):
    return T.max(value + T.cast(bias, "float32"), 0)


def linear_relu(M, N, K):
    emitter = WarpgroupEmitter(BF16, "float32", tile=(128, 128, 64), warps=(8, 1), target="sm_90a")

    @T.prim_func
    def main(
        X: T.Tensor((M, K), BF16), W: T.Tensor((N, K), BF16), bias: T.Tensor((N,), BF16), Y: T.Tensor((M, N), BF16)
    ):
        with T.Kernel(T.ceildiv(N, 128), T.ceildiv(M, 128), threads=emitter.threads) as (col, row):
            x_tile, w_tile = T.alloc_shared(emitter.a_shape, BF16), T.alloc_shared(emitter.b_shape, BF16)
            T.annotate_layout({x_tile: emitter.swizzle_a(x_tile), w_tile: emitter.swizzle_b(w_tile)})
            acc = emitter.alloc_acc()
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=3):
                T.copy(X[row * 128, k * 64], x_tile)
                T.copy(W[col * 128, k * 64], w_tile)
                emitter.mma(x_tile, w_tile, acc)
                emitter.wait(acc)
            emitter.stmatrix(acc, Y[row * 128, col * 128], epilogue=lambda value, m, n: bias_relu(value, bias[n]))

    return main


if __name__ == "__main__":
    kernel = tl_ext.compile(linear_relu(300, 520, 512))
    print(kernel.get_kernel_source())
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
    x, w, bias = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in [(300, 512), (520, 512), (520,)])
    run = kernel if device == "cuda" else kernel.emulate
    run(x, w, bias, y := torch.full((300, 520), torch.nan, device=device).bfloat16())
    assert torch.equal(y, (x.double() @ w.double().T + bias).relu().bfloat16())
    print(f"On {device}, the result equals torch's.")
