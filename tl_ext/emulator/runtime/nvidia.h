// CUDA on the host, and TileLang's calls of the warp-level instructions.
#pragma once
#include "device.h"

#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")

using tfloat32_t = float;
using __half2 = half2;
using nv_bfloat16 = bfloat16_t;
using __nv_bfloat16 = bfloat16_t;
using __nv_bfloat162 = portable::Vector<bfloat16_t, 2>;
using nv_bfloat162 = __nv_bfloat162;
using __nv_fp8x2_storage_t = ushort;
enum { __NV_SATFINITE, __NV_E4M3, __NV_E5M2 };

// Of our own header. hopper.h has the rest.
namespace tl_ext {

inline float exp2(float x) { return flushed(exp2f(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
using emu::fence_acquire;
inline void prefetch_l2(const void*) {}

}  // namespace tl_ext

TL_DEVICE uint __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) { return __pack_bfloat162(low, high); }
TL_DEVICE half2 __float22half2_rn(float2 v) { return {v.x, v.y}; }
TL_DEVICE __nv_bfloat162 __float22bfloat162_rn(float2 v) { return {v.x, v.y}; }
TL_DEVICE float2 __bfloat1622float2(__nv_bfloat162 v) { return {v.x, v.y}; }
TL_DEVICE float2 __half22float2(half2 v) { return {v.x, v.y}; }
TL_DEVICE ushort __nv_cvt_float2_to_fp8x2(float2 v, int, int format) {
  return format == __NV_E4M3 ? portable::packed<ushort>(fp8_e4_t(v.x), v.y)
                             : portable::packed<ushort>(fp8_e5_t(v.x), v.y);
}
TL_DEVICE float2 __tl_cvt_fp8x2_to_float2(ushort bits, int format) {
  if (format == __NV_E4M3) return {portable::E4M3::decode(bits % 256), portable::E4M3::decode(bits / 256)};
  return {portable::E5M2::decode(bits % 256), portable::E5M2::decode(bits / 256)};
}
TL_DEVICE half2 __tl_cvt_fp8x2_to_half2(ushort bits, int format) {
  return __float22half2_rn(__tl_cvt_fp8x2_to_float2(bits, format));
}
template <class T> TL_DEVICE T __ldg(const T* address) { return *address; }
#define __ldcs __ldg
#define __builtin_assume(holds) ((holds) ? void() : emu::unsupported("a __builtin_assume that does not hold"))

template <class T> TL_DEVICE T shuffled(uint mask, T value, int source) {
  emu::shuffle(mask, &value, sizeof(T), source);
  return value;
}
template <class T> TL_DEVICE T portable::from_lane(T value, int source) { return shuffled(~0u, value, source); }

#define SHUFFLE(name, source)                                                       \
  template <class T> TL_DEVICE T name(uint mask, T value, int by, int width = 32) { \
    return shuffled(mask, value, portable::source(by, width));                      \
  }
SHUFFLE(__shfl_sync, lane_at)
SHUFFLE(__shfl_up_sync, lane_up)
SHUFFLE(__shfl_down_sync, lane_down)
SHUFFLE(__shfl_xor_sync, lane_xor)

inline uint __ballot_sync(uint mask, bool vote) { return emu::ballot(mask, vote); }
inline bool __any_sync(uint mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(uint mask, bool vote) { return !__ballot_sync(mask, !vote); }
inline void __syncwarp(uint mask = ~0u) { emu::sync_warp(mask); }

namespace tl {

template <class T> TL_DEVICE T fast_max(T x, T y) { return max(x, y); }
template <class T> TL_DEVICE T fast_min(T x, T y) { return min(x, y); }
template <class V, class... E> TL_DEVICE V make_vec(E... elements) { return portable::packed<V>(elements...); }
template <class V, class E> TL_DEVICE V broadcast(E element) {
  E elements[sizeof(V) / sizeof(E)];
  for (E& each : elements) each = element;
  return portable::bit_cast<V>(elements);
}
template <class T> TL_DEVICE T from_uint1(uint1 word) { return portable::bit_cast<T>(word); }
template <class T> TL_DEVICE uint1 to_uint1(T pair) { return portable::bit_cast<uint1>(pair); }
TL_DEVICE float2 __tl_cvt_bf16x2_to_f32x2(__nv_bfloat162 v) { return {v.x, v.y}; }

inline int get_lane_idx(int = 32) { return portable::lane(); }
inline int get_warp_idx(int = 32) { return threadIdx.x / 32; }
inline int get_warp_idx_sync(int = 32) { return get_warp_idx(); }
inline int get_warp_group_idx(int = 32, int warps = 4) { return get_warp_idx() / warps; }

inline void __sync_thread_partial(int number = 0, int count = 0) { emu::barrier(number, count); }
inline void __named_barrier_arrive(int number, int count) { emu::barrier(number, count, false); }

template <int count> struct NamedBarrier {
  void operator()() const { emu::barrier(1, count); }
};
template <class Op, int threads, int scale, int first = 0, class Barrier = NamedBarrier<0>, int batch = 1,
          int stride = 0>
using AllReduce = portable::AllReduce<Op, threads, scale, first, Barrier, batch, stride>;

#define GLOBAL_ACCESSES(bits, T)                                                                  \
  TL_DEVICE T load_global_##bits(const void* address) { return *static_cast<const T*>(address); } \
  TL_DEVICE void store_global_##bits(void* address, T value) { *static_cast<T*>(address) = value; }
GLOBAL_ACCESSES(32, uint32_t)
GLOBAL_ACCESSES(64, uint2)
GLOBAL_ACCESSES(128, uint4)
#undef GLOBAL_ACCESSES

template <class T> TL_DEVICE T load_global_256(const T* address) { return *address; }
template <class T> TL_DEVICE T load_global_256_conditional(const T* address, bool inside) {
  return inside ? *address : T{};
}
template <class T> TL_DEVICE void store_global_256_conditional(void* address, const T& value, bool inside) {
  if (inside) *static_cast<T*>(address) = value;
}
template <class T> TL_DEVICE void store_global_256(void* address, const T& value) { *static_cast<T*>(address) = value; }

template <int, bool> void prefetch_l2(const void*) {}

template <int N> void cp_async_gs(void* shared, const void* global) { emu::copy_async(shared, global, N, true); }
template <int N> void cp_async_gs_conditional(void* shared, const void* global, bool inside) {
  emu::copy_async(shared, global, N, inside);
}
inline void cp_async_commit() { emu::commit_copies(); }
template <int pending> void cp_async_wait() { emu::wait_copies(pending); }

#define MATRIX_COPIES(count, suffix, transposed)                                               \
  inline void ptx_ldmatrix_x##count##suffix(const void* row, void* registers) {                \
    emu::move_matrices(row, static_cast<uint*>(registers), count, transposed, false);          \
  }                                                                                            \
  template <class... Word> void ptx_stmatrix_m8n8_x##count##suffix(void* row, Word... given) { \
    uint words[count] = {uint(given)...};                                                      \
    emu::move_matrices(row, words, count, transposed, true);                                   \
  }
MATRIX_COPIES(1, , false)
MATRIX_COPIES(2, , false)
MATRIX_COPIES(4, , false)
MATRIX_COPIES(1, _trans, true)
MATRIX_COPIES(2, _trans, true)
MATRIX_COPIES(4, _trans, true)

struct DataType {
  using T = emu::Type;
  static constexpr T kFloat16 = T::f16, kBFloat16 = T::bf16, kTensorFloat32 = T::tf32, kFloat32 = T::f32;
  static constexpr T kFloat64 = T::f64, kInt8 = T::s8, kUInt8 = T::u8, kInt32 = T::s32;
  static constexpr T kFloat8_e4m3 = T::e4m3, kFloat8_e5m2 = T::e5m2;
};

constexpr bool is_fp8(emu::Type type) { return type == emu::Type::e4m3 || type == emu::Type::e5m2; }

template <emu::Type A, emu::Type B, emu::Type C, int m, int n, int k, bool a_by_columns, bool b_by_columns,
          bool saturates = false>
void mma_sync(void* c, const void* a, const void* b) {
  if (a_by_columns || !b_by_columns || saturates) emu::unsupported("an mma.sync that saturates, or is not .row.col");
  emu::multiply({"mma.sync", emu::Family::mma_sync, m, n, k, A, B, C, is_fp8(A) && __CUDA_ARCH__ == 890}, a, b, c);
}

}  // namespace tl

#if __CUDA_ARCH__ == 1000
#include "blackwell.h"
#elif __CUDA_ARCH__ >= 900
#include "hopper.h"
#endif
