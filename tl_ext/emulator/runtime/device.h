// What the source of both vendors needs on the host.
#pragma once
#include "arithmetic.h"
#include "async_api.h"
#include "atomics.h"
#include "debug.h"
#include "nibbles.h"
#include "scans.h"

// g++ reports no access to a struct that a call takes or gives, so a kernel may make no calls of its own.
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

inline void __syncthreads() { emu::barrier(0, 0); }
inline int __syncthreads_count(bool vote) { return emu::count_at_barrier(vote); }
inline bool __syncthreads_or(bool vote) { return emu::count_at_barrier(vote); }
inline bool __syncthreads_and(bool vote) { return !emu::count_at_barrier(!vote); }

namespace cooperative_groups {

struct grid_group {
  void sync() const { emu::sync_grid(); }
};
inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups

template <class T> TL_DEVICE T __ldg(const T* address) { return *address; }
