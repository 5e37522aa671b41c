// Takes the place of ROCm's headers and TileLang's, for a bare clang.
#pragma once

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define TL_DEVICE __device__ __forceinline__
#define HUGE_VALF __builtin_inff()
#define HUGE_VAL __builtin_inf()
#define NAN __builtin_nanf("")

#define AXES(name, read)                                  \
  struct name##_t {                                       \
    static TL_DEVICE unsigned get_x() { return read(x); } \
    static TL_DEVICE unsigned get_y() { return read(y); } \
    static TL_DEVICE unsigned get_z() { return read(z); } \
    __declspec(property(get = get_x)) unsigned x;         \
    __declspec(property(get = get_y)) unsigned y;         \
    __declspec(property(get = get_z)) unsigned z;         \
  };                                                      \
  static const __device__ name##_t name;
#define THREAD_INDEX(axis) __builtin_amdgcn_workitem_id_##axis()
#define BLOCK_INDEX(axis) __builtin_amdgcn_workgroup_id_##axis()
#define BLOCK_SIZE(axis) __builtin_amdgcn_workgroup_size_##axis()
#define GRID_SIZE(axis) __builtin_amdgcn_grid_size_##axis() / BLOCK_SIZE(axis)
AXES(threadIdx, THREAD_INDEX)
AXES(blockIdx, BLOCK_INDEX)
AXES(blockDim, BLOCK_SIZE)
AXES(gridDim, GRID_SIZE)
#define warpSize int(__builtin_amdgcn_wavefrontsize())

TL_DEVICE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

#include "hip.h"

template <class T> TL_DEVICE T portable::from_lane(T value, int source) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * source, word);
  return bit_cast<T>(words);
}

#define ATOMIC(name, builtin)                                                      \
  template <class T, class U> TL_DEVICE T name(T* address, U value, int = 0) {     \
    return builtin(address, T(value), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
  }
ATOMIC(AtomicAdd, __hip_atomic_fetch_add)
ATOMIC(AtomicAddRet, __hip_atomic_fetch_add)
ATOMIC(AtomicMax, __hip_atomic_fetch_max)
ATOMIC(AtomicMin, __hip_atomic_fetch_min)

// The functions that need none of ROCm's device libraries.
#define MATH(name) \
  TL_DEVICE float name##f(float x) { return __builtin_##name##f(x); }
MATH(exp)
MATH(exp2)
MATH(log)
MATH(log2)
MATH(sqrt)
MATH(sin)
MATH(cos)
MATH(fabs)
MATH(floor)
MATH(ceil)
MATH(trunc)
MATH(round)
MATH(rint)
MATH(nearbyint)
TL_DEVICE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
TL_DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
