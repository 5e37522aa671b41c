// What TileLang's headers offer both vendors: reductions, block orders and a little arithmetic.
// The includer declares threadIdx, blockIdx, gridDim and warpSize, and defines portable::from_lane.
#pragma once
#include "floats.h"

namespace portable {

// Gives `value`, and returns the one that lane `source` gave.
template <class T> TL_DEVICE T from_lane(T value, int source);

TL_DEVICE int thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
TL_DEVICE int lane() { return thread() % warpSize; }

// The sources of the four shuffles. A lane whose source lies outside its group of `width` keeps its own value.
TL_DEVICE int lane_at(int index, int width) { return lane() / width * width + (index & (width - 1)); }
TL_DEVICE int lane_up(int by, int width) { return lane() % width >= by ? lane() - by : lane(); }
TL_DEVICE int lane_down(int by, int width) { return lane() % width + by < width ? lane() + by : lane(); }
TL_DEVICE int lane_xor(int mask, int width) {
  return (lane() ^ mask) / width > lane() / width ? lane() : lane() ^ mask;
}

// Combines the values of threads whose numbers differ only in the bits from `scale` up to `threads`.
template <class Op, class T, class Sync>
TL_DEVICE T all_reduce(T value, int threads, int scale, int first, T* shared, Sync sync) {
  const int own = threadIdx.x - first;
  for (int bit = threads / 2; bit >= scale; bit /= 2) {
    if (bit < warpSize) {
      value = Op()(value, from_lane(value, lane() ^ bit));
      continue;
    }
    sync();
    shared[own] = value;
    sync();
    value = Op()(value, shared[own ^ bit]);
  }
  return value;
}

template <class Op, int threads, int scale, int first, class Barrier, int batch, int stride> struct AllReduce {
  template <class T> static TL_DEVICE T run(T value, T* shared = nullptr) {
    return all_reduce<Op>(value, threads, scale, first, shared, Barrier());
  }
  template <class T> static TL_DEVICE void run_batch(T* values, T* shared = nullptr) {
    for (int i = 0; i < batch; ++i) values[i] = run(values[i], shared + i * stride);
  }
};

// Panels `panel` blocks deep along `across`, walked there and back along `along`. Gives (along, across).
// Each `cluster` blocks along x count as one.
TL_DEVICE uint2 serpentine(uint panel, uint along, uint across, uint cluster) {
  const uint block = (blockIdx.y * gridDim.x + blockIdx.x) / cluster;
  const uint number = block / (panel * along), within = block % (panel * along);
  const uint depth = across - number * panel < panel ? across - number * panel : panel;
  return {number % 2 ? along - 1 - within / depth : within / depth, number * panel + within % depth};
}

}  // namespace portable

// A NaN loses to a number.
template <class T, class U> TL_DEVICE T max(T x, U y) { return x < y || x != x ? T(y) : x; }
template <class T, class U> TL_DEVICE T min(T x, U y) { return y < x || x != x ? T(y) : x; }

namespace tl {

using ::max;
using ::min;

#define PORTABLE_REDUCTION(Name, name, result)                                                                       \
  struct Name##Op {                                                                                                  \
    template <class T> TL_DEVICE T operator()(T x, T y) const { return result; }                                     \
  };                                                                                                                 \
  template <class T> TL_DEVICE T name(T value) {                                                                     \
    for (int bit = 16; bit; bit /= 2) value = Name##Op()(value, portable::from_lane(value, portable::lane() ^ bit)); \
    return value;                                                                                                    \
  }
PORTABLE_REDUCTION(Sum, warp_reduce_sum, x + y)
PORTABLE_REDUCTION(Max, warp_reduce_max, max(x, y))
PORTABLE_REDUCTION(Min, warp_reduce_min, min(x, y))
PORTABLE_REDUCTION(BitAnd, warp_reduce_bitand, x& y)
PORTABLE_REDUCTION(BitOr, warp_reduce_bitor, x | y)
PORTABLE_REDUCTION(BitXor, warp_reduce_bitxor, x ^ y)

// A NaN wins, but only in 16 bits.
template <class Op> struct KeepingNan {
  template <class T> TL_DEVICE T operator()(T x, T y) const {
    return sizeof(T) != 2 ? Op()(x, y) : x != x ? x : y != y ? y : Op()(x, y);
  }
};
using MaxOpNan = KeepingNan<MaxOp>;
using MinOpNan = KeepingNan<MinOp>;

template <int panel, int cluster> TL_DEVICE dim3 rasterization2DRowWithCluster() {
  const uint2 at = portable::serpentine(panel, gridDim.x / cluster, gridDim.y, cluster);
  return {at.x * cluster + blockIdx.x % cluster, at.y, blockIdx.z};
}

template <int panel, int cluster> TL_DEVICE dim3 rasterization2DColumnWithCluster() {
  const uint2 at = portable::serpentine(panel, gridDim.y, gridDim.x / cluster, cluster);
  return {at.y * cluster + blockIdx.x % cluster, at.x, blockIdx.z};
}

template <int panel> TL_DEVICE dim3 rasterization2DRow() { return rasterization2DRowWithCluster<panel, 1>(); }
template <int panel> TL_DEVICE dim3 rasterization2DColumn() { return rasterization2DColumnWithCluster<panel, 1>(); }

#define PORTABLE_PAIRWISE(name, result)                        \
  template <class Pair> TL_DEVICE Pair name(Pair a, Pair b) {  \
    const auto each = [](float x, float y) { return result; }; \
    return {each(a.x, b.x), each(a.y, b.y)};                   \
  }
PORTABLE_PAIRWISE(add2, x + y)
PORTABLE_PAIRWISE(sub2, x - y)
PORTABLE_PAIRWISE(mul2, x* y)
PORTABLE_PAIRWISE(max2, max(x, y))
PORTABLE_PAIRWISE(min2, min(x, y))
template <class Pair> TL_DEVICE Pair abs2(Pair a) { return {__builtin_fabsf(a.x), __builtin_fabsf(a.y)}; }
template <class Pair> TL_DEVICE Pair fma2(Pair a, Pair b, Pair c) {
  return {portable::fused(a.x, b.x, c.x), portable::fused(a.y, b.y, c.y)};
}

template <int exponent, class T> TL_DEVICE T pow_of_int(T x) {
  if constexpr (exponent > 1) return pow_of_int<exponent - 1>(x) * x;
  else return x;
}

}  // namespace tl
