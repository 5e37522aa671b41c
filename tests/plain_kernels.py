"""Right kernels in plain TileLang."""

import tilelang.language as T

F16, F32 = "float16", "float32"


def matmul(M=200, N=136, K=192):
    @T.prim_func
    def main(A: T.Tensor((M, K), F16), B: T.Tensor((K, N), F16), C: T.Tensor((M, N), F16)):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=128) as (col, row):
            a, b, out = (T.alloc_shared((64, 64), F16) for _ in "123")
            sums = T.alloc_fragment((64, 64), F32)
            T.clear(sums)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[k * 64, col * 64], b)
                T.gemm(a, b, sums)
            T.copy(sums, out)
            T.copy(out, C[row * 64, col * 64])

    return main


def softmax(rows=10, width=512):
    @T.prim_func
    def main(X: T.Tensor((rows, width), F16), Y: T.Tensor((rows, width), F16), Sums: T.Tensor((rows,), F32)):
        with T.Kernel(T.ceildiv(rows, 4), threads=256) as block:
            x = T.alloc_fragment((4, width), F32)
            most, sums = T.alloc_fragment((4,), F32), T.alloc_fragment((4,), F32)
            T.copy(X[block * 4, 0], x)
            T.reduce_max(x, most, dim=1)
            for i, j in T.Parallel(4, width):
                x[i, j] = T.exp(x[i, j] - most[i])
            T.reduce_sum(x, sums, dim=1)
            for i, j in T.Parallel(4, width):
                x[i, j] /= sums[i]
            T.copy(x, Y[block * 4, 0])
            T.copy(sums, Sums[block * 4 : block * 4 + 4])

    return main


def attention(heads=2, length=192, width=64):
    shape, by_rows = (heads, length, width), T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(Q: T.Tensor(shape, F16), K: T.Tensor(shape, F16), V: T.Tensor(shape, F16), Y: T.Tensor(shape, F16)):
        with T.Kernel(length // 64, heads, threads=128) as (block, head):
            q, k, v = (T.alloc_shared((64, width), F16) for _ in "123")
            scores, y = T.alloc_fragment((64, 64), F32), T.alloc_fragment((64, width), F32)
            weights = T.alloc_shared((64, 64), F16)
            most, before, part, total = (T.alloc_fragment((64,), F32) for _ in "1234")
            T.copy(Q[head, block * 64 : block * 64 + 64, :], q)
            T.clear(y)
            T.clear(total)
            T.fill(most, -1e30)
            for step in T.Pipelined(block + 1, num_stages=2):
                T.copy(K[head, step * 64 : step * 64 + 64, :], k)
                for i, j in T.Parallel(64, 64):
                    scores[i, j] = T.if_then_else(block * 64 + i >= step * 64 + j, 0, -1e30)
                T.gemm(q, k, scores, transpose_B=True, policy=by_rows)
                T.copy(most, before)
                T.reduce_max(scores, most, dim=1, clear=False)
                for i, j in T.Parallel(64, 64):
                    scores[i, j] = T.exp(scores[i, j] - most[i])
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(64):
                    before[i] = T.exp(before[i] - most[i])
                    total[i] = total[i] * before[i] + part[i]
                for i, j in T.Parallel(64, width):
                    y[i, j] *= before[i]
                T.copy(scores, weights)
                T.copy(V[head, step * 64 : step * 64 + 64, :], v)
                T.gemm(weights, v, y, policy=by_rows)
            for i, j in T.Parallel(64, width):
                Y[head, block * 64 + i, j] = y[i, j] / total[i]

    return main
