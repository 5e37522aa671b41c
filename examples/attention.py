"""FlashAttention's forward pass, for every target: causal or not, with grouped query heads and any length."""

import math

import tilelang.language as T
import torch

import tl_ext
from tl_ext.intrinsics import TileLoader, emitter_for

TILES = {"sm_90a": (128, 128, 8, 3)}
"""A block's queries, the keys of a step, the warps and the stages."""


def attention(batch=1, heads=4, kv_heads=2, length=200, dim=64, causal=True, dtype="float16", target=None, tiles=None):
    """Q and O are [batch, heads, length, dim], and K and V have `kv_heads`. `length` may be a `T.dynamic`."""
    M, N, warps, stages, turns_wanted = tiles or (64, 64, 4, 2, False)
    qk = emitter_for(dtype, "float32", tile=(M, N, dim), warps=(warps, 1), target=target)
    pv = emitter_for(dtype, "float32", tile=(M, dim, N), warps=(warps, 1), target=target, b_transposed=False)
    scale = math.log2(math.e) / math.sqrt(dim)
    q_shape, kv_shape = (batch, heads, length, dim), (batch, kv_heads, length, dim)

    @T.macro
    def softmax(scores, largest, total, shrink, top, left):
        """Turns scores into weights below the rows' largest so far. Earlier weights are to `shrink` to that."""
        if left + N > (top + 1 if causal else length):
            for i, j in T.Parallel(M, N):
                is_seen = left + j <= top + i if causal else left + j < length
                scores[i, j] = T.if_then_else(is_seen, scores[i, j], -T.infinity("float32"))
        T.copy(largest, shrink)
        T.reduce_max(scores, largest, dim=1, clear=False)
        for i in T.Parallel(M):
            shrink[i] = T.exp2((shrink[i] - largest[i]) * scale)
            total[i] *= shrink[i]
        for i, j in T.Parallel(M, N):
            scores[i, j] = T.exp2(scores[i, j] * scale - largest[i] * scale)
        T.reduce_sum(scores, total, dim=1, clear=False)

    @T.prim_func
    def main(
        Q: T.Tensor(q_shape, dtype), K: T.Tensor(kv_shape, dtype), V: T.Tensor(kv_shape, dtype), O: T.Tensor(q_shape, dtype)
    ):
        T.annotate_pass_configs({"tl.enable_fast_math": True, "tl.disable_thread_storage_sync": True, "tl.disable_shared_memory_reuse": True})
        with T.Kernel(T.ceildiv(length, M), heads, batch, threads=qk.threads) as (block, head, item):
            top, group = (T.ceildiv(length, M) - 1 - block) * M, head // (heads // kv_heads)  # The longest go first.
            steps = T.ceildiv(T.min(top + M, length) if causal else length, N)
            keys = TileLoader(qk, qk.b, lambda step: K[item, group, step * N, 0], steps, stages)
            values = TileLoader(pv, pv.b, lambda step: V[item, group, step * N, 0], steps, stages)
            q, scores, out = qk.as_operand(Q[item, head, top, 0]), qk.alloc_acc(), pv.alloc_acc()
            largest, total, shrink = [T.alloc_fragment((M,), "float32") for _ in range(3)]
            turns = qk.ping_pong(scores, turns_wanted)
            T.fill(largest, -T.infinity("float32"))
            T.clear(total)
            T.clear(out)

            qk.mma(q, keys.wait(), scores, clear=True)
            qk.wait(scores)
            keys.release()
            softmax(scores, largest, total, shrink, top, 0)
            for step in T.serial(1, steps):  # On Hopper, one step's softmax runs beside the last one's product with V.
                weights = pv.as_operand(scores)
                k_tile = keys.wait()
                turns.wait()
                qk.mma(q, k_tile, scores, clear=True)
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
            for i, j in T.Parallel(M, dim):
                out[i, j] /= total[i]
            pv.stmatrix(out, O[item, head, top, 0])

    return main
