// The names that only HIP source uses. The includer also defines __syncthreads.
#pragma once
#include "scans.h"

#define PORTABLE_REGISTERS(name, T, N) typedef T name __attribute__((vector_size(N * sizeof(T))));
PORTABLE_REGISTERS(float16x4, short, 4)  // clang converts between vectors of one size.
PORTABLE_REGISTERS(float16x8, short, 8)
PORTABLE_REGISTERS(bfloat16x4_vec, short, 4)
PORTABLE_REGISTERS(bfloat16x8_vec, short, 8)
PORTABLE_REGISTERS(int32x4, int, 4)
PORTABLE_REGISTERS(int32x16, int, 16)
PORTABLE_REGISTERS(float32x4, float, 4)
PORTABLE_REGISTERS(float32x16, float, 16)
PORTABLE_REGISTERS(float32x32, float, 32)

using bfloat16x2 = portable::Vector<bfloat16_t, 2>;

template <class E, class Pair> TL_DEVICE E tl_fp8x2_get_lane(Pair pair, int i) { return i ? pair.y : pair.x; }
template <class Pair, class E> TL_DEVICE void tl_fp8x2_set_lane(Pair& pair, int i, E e) { (i ? pair.y : pair.x) = e; }

#define PORTABLE_SHUFFLE(name, source)                                         \
  template <class T> TL_DEVICE T name(T value, int by, int width = warpSize) { \
    return portable::from_lane(value, portable::source(by, width));            \
  }
PORTABLE_SHUFFLE(__shfl, lane_at)
PORTABLE_SHUFFLE(__shfl_up, lane_up)
PORTABLE_SHUFFLE(__shfl_down, lane_down)
PORTABLE_SHUFFLE(__shfl_xor, lane_xor)

namespace tl {

struct BlockBarrier {
  TL_DEVICE void operator()() const { __syncthreads(); }
};

template <class Op, int threads, int scale, int first = 0, int batch = 1, int stride = 0>
using AllReduce = portable::AllReduce<Op, threads, scale, first, BlockBarrier, batch, stride>;

// In TileLang's HIP these are ordinary copies.
template <int N> TL_DEVICE void cp_async_gs_conditional(void* shared, const void* global, bool inside) {
  using Words = portable::Vector<uint, N / 4>;
  Words words = {};
  if (inside) words = *static_cast<const Words*>(global);
  *static_cast<Words*>(shared) = words;
}
template <int N> TL_DEVICE void cp_async_gs(void* shared, const void* global) {
  cp_async_gs_conditional<N>(shared, global, true);
}
TL_DEVICE void cp_async_commit() {}
template <int N = 0> TL_DEVICE void cp_async_wait() {}

}  // namespace tl
