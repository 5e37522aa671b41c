"""Kernels whose blocks work together in clusters. Each is right unless it is given the name of a `fault`."""

from functools import partial
from math import prod

import tilelang.language as T
from faulty_kernels import BY_HAND, F32

F16, at = "float16", T.address_of
STORE_REMOTE = r"""
#ifndef TL_EXT_NVIDIA_H
#define TL_EXT_NVIDIA_H
#include <tl_templates/cuda/copy_sm90.h>
#include <tl_templates/cuda/cluster.h>
namespace tl_ext {
TL_DEVICE void store_remote(void* shared, int rank, Barrier& barrier, const void* words) {
  const uint32_t* w = static_cast<const uint32_t*>(words);
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :: "r"(tl::set_block_rank(smem_ptr_to_uint(shared), rank)),
                  "r"(tl::set_block_rank(smem_ptr_to_uint(&barrier), rank)), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}
}
#endif  // TL_EXT_NVIDIA_H
"""
BULK_MULTICAST = """
#include <tl_templates/cuda/copy_sm90.h>
TL_DEVICE void multicast(void* shared, const void* global, Barrier& barrier, int bytes, int mask) {
  tl::tma_load_multicast(shared, const_cast<void*>(global), reinterpret_cast<uint64_t&>(barrier), bytes, mask);
}
"""
LOAD_REMOTE = """
#include <cooperative_groups.h>
#include <tl_templates/cuda/common.h>
TL_DEVICE float load_remote(float* shared, int rank) {
  return *cooperative_groups::this_cluster().map_shared_rank(shared, rank);
}
"""


def rotate(fault=None, cluster=(2, 1, 1), grid=(4, 1, 1)):
    """Each block stores its row in the shared memory of the next rank, which writes it out."""

    @T.prim_func
    def main(X: T.Tensor((*grid, 64), F32), Y: T.Tensor((*grid, 64), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(*grid, cluster_dims=cluster, threads=64) as (x, y, z):
            own, got = T.alloc_shared((64,), F32), T.alloc_shared((64,), F32)
            t, rank = T.get_thread_binding(), T.block_rank_in_cluster()
            T.pdl_sync()
            own[t] = X[x, y, z, t]
            if fault == "no start":
                T.sync_threads()
            else:
                T.cluster_sync()
            if fault == "rank":
                T.copy_cluster(own, got, dst_block=rank + 1)
            elif fault == "half":
                T.copy_cluster(own[:32], got[:32], dst_block=(rank + 1) % prod(cluster))
            else:
                T.copy_cluster(own, got, dst_block=(rank + 1) % prod(cluster))
            if fault == "relaxed":
                T.cluster_arrive_relaxed()
            else:
                T.cluster_arrive()
            if fault != "early read":
                T.cluster_wait()
            Y[x, y, z, t] = got[t]
            if fault == "early read":
                T.cluster_wait()
            T.cluster_sync()

    return main


def peek(fault=None, reader=0):
    """One block reads the other's shared memory."""

    @T.prim_func
    def main(X: T.Tensor((64,), F32), Y: T.Tensor((64,), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(2, cluster_dims=2, threads=64, prelude=LOAD_REMOTE) as block:
            t, line = T.get_thread_binding(), T.alloc_shared((64,), F32)
            T.pdl_sync()
            line[t] = X[t] if block != reader else 0
            T.cluster_sync()
            if block == reader:
                Y[t] = T.call_extern(F32, "load_remote", at(line[t]), 1 - reader)
            if fault != "owner exits":
                T.cluster_sync()

    return main


def through_global(fault=None):
    """Two blocks swap rows by way of a tensor. Half of their threads end before the barrier."""

    @T.prim_func
    def main(X: T.Tensor((2, 32), F32), Swap: T.Tensor((2, 32), F32), Y: T.Tensor((2, 32), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(2, cluster_dims=2, threads=64) as block:
            t = T.get_thread_binding()
            T.pdl_sync()
            if t < 32:
                Swap[block, t] = X[block, t]
                if fault == "relaxed":
                    T.cluster_arrive_relaxed()
                else:
                    T.cluster_arrive()
                T.cluster_wait()
                Y[block, t] = Swap[1 - block, t]

    return main


def hand_over(fault=None, sender=0):
    """One block copies a row to the other by TMA."""

    @T.prim_func
    def main(X: T.Tensor((64,), F32), Y: T.Tensor((64,), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(2, cluster_dims=2, threads=64) as block:
            own, got, full = T.alloc_shared((64,), F32), T.alloc_shared((64,), F32), T.alloc_cluster_barrier([1])
            t = T.get_thread_binding()
            T.pdl_sync()
            if block == sender:
                own[t] = X[t]
                T.fence_proxy_async()
                T.sync_threads()
                T.copy_cluster(own, got, dst_block=1 - sender, remote_barrier=full[0])
            else:
                T.mbarrier_wait_parity(full[0], 0)
                Y[t] = got[t]
            if fault != "sender exits":
                T.cluster_sync()

    return main


def split_sum(fault=None, ranks=4):
    """Y is the sum of X's rows. Each rank sums two that its last warp loads, and gets a share of all the partial sums.

    They land in the buffer that held the rows.
    """
    share = 4 // ranks

    @T.prim_func
    def main(X: T.Tensor((2 * ranks, 4 * 256), F16), Y: T.Tensor((4, 64, 4), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(ranks, cluster_dims=ranks, threads=96, prelude=STORE_REMOTE) as rank:
            ring, sums = T.alloc_shared((2, 4 * 256), F16), T.alloc_local((4, 4), F32)
            partials = T.view(ring, (ranks, share, 64, 4), F32)
            full, landed, ready = T.alloc_barrier([1]), T.alloc_barrier([1]), T.alloc_barrier([2 * ranks])
            t = T.get_thread_binding()
            T.pdl_sync()
            if fault == "unfenced init":
                if t == 0:
                    T.ptx_init_barrier_thread_count(ready[0], 2 * ranks)
                T.sync_threads()
            T.cluster_arrive_relaxed()
            T.cluster_wait()
            if t == 64:
                T.mbarrier_arrive_expect_tx(full[0], 4096)
                T.call_extern("handle", "tl::tma_load", at(ring[0, 0]), at(X[2 * rank, 0]), full[0], 4096)
            if t < 64:
                T.mbarrier_wait_parity(full[0], 0)
                for i, j in T.grid(4, 4):
                    sums[i, j] = T.float32(ring[0, i * 256 + t * 4 + j]) + T.float32(ring[1, i * 256 + t * 4 + j])
                T.fence_proxy_async()
                T.sync_warp()
                if t % 32 < (ranks - 1 if fault == "lost arrival" else ranks):
                    T.ptx_arrive_cluster_barrier(ready[0], t % 32)
                if fault != "not ready":
                    T.mbarrier_wait_parity(ready[0], 0)
                for i in T.unroll(4):
                    slot = at(partials[rank, i % share, t, 0])
                    T.call_extern("handle", "tl_ext::store_remote", slot, i // share, landed[0], at(sums[i, 0]))
                if fault == "not ready":
                    T.mbarrier_wait_parity(ready[0], 0)
                if t == 0:
                    T.mbarrier_arrive_expect_tx(landed[0], 4096)
                if fault != "not landed":
                    T.mbarrier_wait_parity(landed[0], 0)
                for i, j in T.grid(share, 4):
                    sums[i, j] = 0
                    for other in T.unroll(ranks):
                        sums[i, j] += partials[other, i, t, j]
                    Y[rank * share + i, t, j] = sums[i, j]

    return main


def halves(fault=None):
    """Both blocks sum X's rows, which pass through two stages. Each block's last warp loads half of a row for both."""
    multicast, mask = partial(T.call_extern, "handle", "multicast"), 7 if fault == "mask" else 3

    @T.prim_func
    def main(X: T.Tensor((5, 64), F32), Y: T.Tensor((2, 64), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(2, cluster_dims=2, threads=96, prelude=BULK_MULTICAST) as rank:
            ring, total = T.alloc_shared((2, 64), F32), T.alloc_local((1,), F32)
            full, empty = T.alloc_barrier([1, 1]), T.alloc_barrier([2, 2] if fault == "own release" else [4, 4])
            t = T.get_thread_binding()
            T.pdl_sync()
            T.cluster_arrive_relaxed()
            T.cluster_wait()
            if t == 64:
                for k in T.serial(5 if fault == "no drain" else 7):
                    T.mbarrier_wait_parity(empty[k % 2], k // 2 % 2 ^ 1)
                    if k < 5:
                        T.mbarrier_arrive_expect_tx(full[k % 2], 256)
                        multicast(at(ring[k % 2, rank * 32]), at(X[k, rank * 32]), full[k % 2], 128, mask)
            if t < 64:
                total[0] = 0
                for k in T.serial(5):
                    T.mbarrier_wait_parity(full[k % 2], k // 2 % 2)
                    total[0] += ring[k % 2, t]
                    T.fence_proxy_async()
                    T.sync_warp()
                    if t % 32 == rank if fault == "own release" else t % 32 < 2:
                        T.ptx_arrive_cluster_barrier(empty[k % 2], t % 32)
                Y[rank, t] = total[0]

    return main


def matmul(order="row"):
    """Each pair of blocks shares its tiles of B, by multicast."""

    @T.prim_func
    def main(A: T.Tensor((256, 128), F16), B: T.Tensor((192, 128), F16), C: T.Tensor((256, 192), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.ClusterKernel(4, 3, cluster_dims=2, threads=128) as (row, col):
            a, b = T.alloc_shared((64, 64), F16), T.alloc_shared((64, 64), F16)
            c, full = T.alloc_fragment((64, 64), F32), T.alloc_barrier([128])
            T.use_swizzle(4, order=order)
            T.pdl_sync()
            T.clear(c)
            for k in T.serial(2):
                T.cluster_sync()
                T.tma_copy(A[row * 64, k * 64], a, barrier=full[0])
                T.tma_copy(B[col * 64, k * 64], b, barrier=full[0], annotations={"cluster_mask": 3})
                T.mbarrier_arrive(full[0])
                T.mbarrier_wait_parity(full[0], k)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[row * 64, col * 64])
            T.cluster_sync()

    return main


def own_tmem():
    """Both blocks have sums in the same columns of tensor memory at once."""

    @T.prim_func
    def main(A: T.Tensor((256, 64), F16), B: T.Tensor((256, 64), F16), C: T.Tensor((256, 256), F32)):
        T.annotate_pass_configs({"tl.disable_warp_specialized": True})
        with T.ClusterKernel(2, cluster_dims=2, threads=128) as row:
            a, b = T.alloc_shared((128, 64), F16), T.alloc_shared((256, 64), F16)
            sums, done = T.alloc_tmem((128, 256), F32), T.alloc_barrier(1)
            c = T.alloc_fragment((128, 256), F32)
            T.copy(A[row * 128, 0], a)
            T.copy(B, b)
            T.gemm(a, b, sums, transpose_B=True, mbar=done, clear_accum=True)
            T.cluster_sync()
            T.copy(sums, c)
            T.copy(c, C[row * 128, 0])

    return main
