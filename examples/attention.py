"""FlashAttention's forward pass, on every target: causal or not, with grouped query heads, at any length."""

import math

import tilelang.language as T
import torch

import tl_ext
from tl_ext.intrinsics import TileLoader, WarpEmitter, WarpgroupEmitter, resolve_target

F32 = "float32"
# The loaders have the only barriers that it needs, and TileLang's own would keep the warpgroups in step.
OPTIONS = ["tl.disable_thread_storage_sync", "tl.disable_shared_memory_reuse", "tl.enable_fast_math"]


def attention(batch=1, heads=4, kv_heads=2, length=200, dim=64, causal=True, dtype="float16", target=None):
    """Q and Out are [batch, heads, length, dim], and K and V have `kv_heads`. `batch` and `length` may be dynamic."""
    if kv_heads < 1 or heads % kv_heads or dim > 128:
        raise ValueError(f"kv_heads must divide heads, and dim be at most 128; they are {kv_heads}, {heads} and {dim}")
    target = resolve_target(target)
    if target.name == "sm_90a":  # A block takes M queries, and N keys at a time.
        Emitter, M, N, stages = (WarpgroupEmitter, 128, 80, 3) if dim <= 64 else (WarpgroupEmitter, 128, 128, 2)
    else:
        Emitter, M, N, stages = WarpEmitter, 64, target.warp_size // 2 if target.is_amd else 64, 2
    qk = Emitter(dtype, F32, tile=(M, N, dim), warps=(M // 16, 1), target=target)
    pv = Emitter(dtype, F32, tile=(M, dim, N), warps=(M // 16, 1), target=target, b_transposed=False)
    scale = math.log2(math.e) / math.sqrt(dim)
    lift = 15 if target.name == "gfx90a" else 0  # It flushes subnormal weights. The total takes the same 2^15.
    Queries, Keys = (lambda count=count: T.Tensor((batch, count, length, dim), dtype) for count in (heads, kv_heads))

    @T.macro
    def softmax(scores, largest, total, shrink, top, left):
        """Turns scores into weights, relative to each row's largest so far. Earlier weights must `shrink` to that."""
        if left + N > (top + 1 if causal else length):
            for i, j in T.Parallel(M, N):
                is_seen = left + j <= top + i if causal else left + j < length
                scores[i, j] = T.if_then_else(is_seen, scores[i, j], -T.infinity(F32))
        T.copy(largest, shrink)
        T.reduce_max(scores, largest, dim=1, clear=False)
        for i in T.Parallel(M):
            shrink[i] = T.exp2((shrink[i] - largest[i]) * scale)
            total[i] *= shrink[i]
        for i, j in T.Parallel(M, N):
            scores[i, j] = T.exp2(scores[i, j] * scale - (largest[i] * scale - lift))
        T.reduce_sum(scores, total, dim=1, clear=False)

    @T.prim_func
    def main(Q: Queries(), K: Keys(), V: Keys(), Out: Queries()):
        T.annotate_pass_configs(dict.fromkeys(OPTIONS, True))
        with T.Kernel(T.ceildiv(length, M), heads, batch, threads=qk.threads) as (block, head, item):
            top, group = (T.ceildiv(length, M) - 1 - block) * M, head // (heads // kv_heads)  # The longest go first.
            steps = T.ceildiv(T.min(top + M, length) if causal else length, N)
            queries = TileLoader(qk, qk.a, lambda _: Q[item, head, top, 0], count=1, stages=1)
            keys = TileLoader(qk, qk.b, lambda step: K[item, group, step * N, 0], steps, stages)
            values = TileLoader(pv, pv.b, lambda step: V[item, group, step * N, 0], steps, stages)
            scores, out = qk.alloc_acc(), pv.alloc_acc()
            largest, total, shrink = [T.alloc_fragment((M,), F32) for _ in (1, 2, 3)]
            turns = qk.ping_pong(scores, dim > 64)
            T.fill(largest, -T.infinity(F32))
            T.clear(total)
            T.clear(out)

            q = queries.wait()
            qk.mma(q, keys.wait(), scores, clear=True)
            qk.wait(scores)
            keys.release()
            softmax(scores, largest, total, shrink, top, 0)
            for step in T.serial(1, steps):  # On Hopper, one warpgroup has both products while the other has a softmax.
                weights, k = pv.as_operand(scores), keys.wait()
                turns.wait()
                qk.mma(q, k, scores, clear=True)
                pv.mma(weights, values.wait(), out)
                turns.pass_on()
                qk.wait(scores, pending=1)
                keys.release()
                softmax(scores, largest, total, shrink, top, step * N)
                pv.wait(out)
                values.release()
                for i, j in T.Parallel(M, dim):
                    out[i, j] *= shrink[i]
            pv.mma(pv.as_operand(scores), values.wait(), out)
            pv.wait(out)
            pv.stmatrix(out, Out[item, head, top, 0], epilogue=lambda value, row, col: value / total[row - top])

    return main


if __name__ == "__main__":
    device, target = ("cuda", None) if torch.cuda.is_available() else ("cpu", "sm_80")
    kernel = tl_ext.compile(attention(target=target))
    print(kernel.get_kernel_source())
    q, k, v = (torch.randn(1, heads, 200, 64, device=device).half() for heads in (4, 2, 2))
    (kernel if device == "cuda" else kernel.emulate)(q, k, v, out := torch.full_like(q, torch.nan))
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True
    )
    # The weights and the result are each rounded to 11 bits.
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=2**-10 * float(v.abs().max()))
    print(f"On {device}, the result equals torch's within rounding.")
