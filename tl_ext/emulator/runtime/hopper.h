// TileLang's calls of mbarriers, clusters, TMA and wgmma, and those of our own header.
#pragma once
#include "async_api.h"

using CUtensorMap = emu::TensorMap;

struct Barrier {
  uint64_t state;

  void init(int count) { emu::init_mbarrier(this, count); }
  void wait(int parity) { emu::wait_mbarrier(this, parity); }
  void arrive() { emu::arrive(this); }
  void arrive(int rank, uint predicate = 1) {
    if (predicate) emu::arrive_remotely(this, rank);
  }
  void expect_transaction(int bytes) { emu::expect_bytes(this, bytes); }
  void arrive_and_expect_tx(int bytes) { expect_transaction(bytes), arrive(); }
  void arrive_and_expect_tx(int bytes, int rank, uint predicate = 1) {
    if (predicate == 1) emu::arrive_remotely(this, rank, bytes);
  }
};

inline void cudaTriggerProgrammaticLaunchCompletion() { emu::trigger_successor(); }
inline void cudaGridDependencySynchronize() { emu::wait_for_predecessor(); }

namespace cooperative_groups {

struct cluster_group {
  template <class T> T* map_shared_rank(T* shared, int rank) const {
    return static_cast<T*>(emu::remote(shared, rank));
  }
};
inline cluster_group this_cluster() { return {}; }

}  // namespace cooperative_groups

namespace cute::SM90::GMMA {
using SM80::MMA::SparseSel;
}

namespace tl_ext {

inline void store_remote(void* shared, int rank, Barrier& barrier, const void* words) {
  emu::store_remotely(shared, rank, &barrier, words);
}

}  // namespace tl_ext

namespace tl {

inline int block_rank_in_cluster() { return emu::block_rank(); }
inline void cluster_arrive() { emu::arrive_at_cluster(false); }
inline void cluster_arrive_relaxed() { emu::arrive_at_cluster(true); }
inline void cluster_wait() { emu::wait_for_cluster(); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }

// One thread in each run of `threads`, or in the whole block for 0.
template <int threads> bool tl_shuffle_elect() {
  return portable::lane() == 0 && (threads ? get_warp_idx() % ((threads + 31) / 32) : get_warp_idx()) == 0;
}

template <int> void warpgroup_reg_alloc() {}
template <int> void warpgroup_reg_dealloc() {}
inline void fence_barrier_init() { emu::fence_inits(); }
inline void fence_proxy_async() { emu::fence_proxy(); }
inline void prefetch_tma_descriptor(const CUtensorMap&) {}
inline void mbarrier_cp_async_arrive_noinc(Barrier& barrier) { emu::arrive_after_copies(&barrier); }

enum class CacheHintSm90 { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST };

template <CacheHintSm90 = {}, class... Index>
void tma_load(const CUtensorMap& map, Barrier& barrier, const void* shared, Index... at) {
  emu::load_box(map, {sizeof...(at), {int(at)...}}, shared, &barrier);
}
template <CacheHintSm90 = {}, class... Index> void tma_store(const CUtensorMap& map, const void* shared, Index... at) {
  emu::store_box(map, {sizeof...(at), {int(at)...}}, shared);
}
template <class... Index> void tma_store_add(const CUtensorMap& map, const void* shared, Index... at) {
  emu::store_box(map, {sizeof...(at), {int(at)...}}, shared, true);
}
inline void tma_store_add(const float* shared, float* global, int bytes) {
  emu::store_bulk(global, shared, bytes, true);
}
template <CacheHintSm90 = {}>
void tma_load_im2col(const CUtensorMap& map, Barrier& barrier, const void* shared, int c, int w, int h, int n,
                     ushort w_offset, ushort h_offset) {
  emu::load_box(map, {4, {c, w, h, n}, emu::Coordinates::im2col, {w_offset, h_offset}}, shared, &barrier);
}
template <CacheHintSm90 = {}> void tma_load(void* shared, const void* global, Barrier& barrier, uint bytes) {
  emu::load_bulk(shared, global, bytes, &barrier);
}
template <CacheHintSm90 = {}> void tma_store(void* global, const void* shared, uint bytes) {
  emu::store_bulk(global, shared, bytes);
}
template <CacheHintSm90 = {}, class... Index>
void tma_load_multicast(const CUtensorMap& map, Barrier& barrier, const void* shared, ushort mask, Index... at) {
  emu::load_box(map, {sizeof...(at), {int(at)...}}, shared, &barrier, mask);
}
template <class Word>
void tma_load_multicast(void* shared, const void* global, Word& barrier, uint bytes, ushort mask) {
  emu::load_bulk(shared, global, bytes, &barrier, mask);
}
inline void tma_store_cluster(void* shared, const void* source, int rank, uint bytes, Barrier& barrier) {
  emu::copy_to_block(shared, source, rank, bytes, &barrier);
}
inline void tma_store_arrive() { emu::commit_stores(); }
template <int pending, bool = true> void tma_store_wait() { emu::wait_stores(pending); }

// Adding moves the start address, in units of 2^shift times 16 bytes.
template <int shift> struct Descriptor {
  uint64_t bits;

  Descriptor(uint64_t bits = 0) : bits(bits) {}
  operator uint64_t() const { return bits; }
  template <class T> Descriptor operator+(T offset) const {
    return bits >> 32 << 32 | uint(bits + (uint(offset) >> shift));
  }

  void describe(const void* start, uint64_t leading, uint64_t stride, uint64_t rest) {
    bits = emu::shared_address(start) / 16 | leading % 0x4000 << 16 | stride % 0x4000 << 32 | rest;
  }
};
template <class T, int shift> void increase_descriptor_offset(Descriptor<shift>& descriptor, T bytes) {
  descriptor = descriptor + (bytes >> (4 - shift));
}

#if __CUDA_ARCH__ >= 1000

inline void clc_try_cancel(void* response, const void* barrier) { emu::try_cancel(response, barrier, false); }
inline void clc_try_cancel_multicast(void* response, const void* barrier) { emu::try_cancel(response, barrier, true); }

inline emu::Cancelled clc_answer(const void* response) {
  const emu::Cancelled answer = *static_cast<const emu::Cancelled*>(response);
  return fence_proxy_async(), answer;
}
inline int clc_is_canceled(const void* response) { return clc_answer(response).is_cancelled; }
inline uint clc_get_first_ctaid_x(const void* response) { return clc_answer(response).first_block.x; }
inline uint clc_get_first_ctaid_y(const void* response) { return clc_answer(response).first_block.y; }
inline uint clc_get_first_ctaid_z(const void* response) { return clc_answer(response).first_block.z; }

#elif __CUDA_ARCH__ == 900

using GmmaDescriptor = Descriptor<0>;

template <uint64_t swizzle = 0, int leading = 0, int stride = 0>
void initialize_wgmma_descriptor(GmmaDescriptor& descriptor, const void* start) {
  descriptor.describe(start, leading, stride, swizzle << 62);
}

#define WGMMA(name, First, descriptor, registers, summing)                                                    \
  template <emu::Type A, emu::Type B, emu::Type C, int m, int n, int k, bool a_transposed, bool b_transposed, \
            int a_sign = 1, int b_sign = 1, int selector = 0>                                                 \
  void name(First a, uint64_t b, uint* sums, bool accumulates, uint metadata = 0) {                           \
    emu::start_wgmma({A,                                                                                      \
                      B,                                                                                      \
                      C,                                                                                      \
                      n,                                                                                      \
                      k,                                                                                      \
                      a_transposed,                                                                           \
                      b_transposed,                                                                           \
                      a_sign != b_sign,                                                                       \
                      accumulates,                                                                            \
                      descriptor,                                                                             \
                      b,                                                                                      \
                      registers,                                                                              \
                      sums,                                                                                   \
                      summing,                                                                                \
                      {{metadata}, {selector}}});                                                             \
  }
WGMMA(wgmma_ss, uint64_t, a, nullptr, nullptr)
WGMMA(wgmma_rs, const uint*, 0, a, nullptr)
WGMMA(wgmma_sp_ss, uint64_t, a, nullptr, emu::sum_sparse)
WGMMA(wgmma_sp_rs, const uint*, 0, a, emu::sum_sparse)

inline void warpgroup_fence_operand(const void*, int) {}
inline void warpgroup_arrive() { emu::fence_wgmmas(); }
inline void warpgroup_commit_batch() { emu::commit_wgmmas(); }
template <int pending> void warpgroup_wait() { emu::wait_wgmmas(pending); }
template <int pending> void wait_wgmma() { emu::wait_wgmmas(pending); }

#endif

}  // namespace tl
