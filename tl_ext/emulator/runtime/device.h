// What the source of both vendors needs on the host.
#pragma once
#include <math.h>

#include "api.h"
#include "library.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

inline void __syncthreads() { emu::barrier(0, 0); }

inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf

#define HALF_MATH(name) \
  template <class T> T h##name(T x) { return name##f(x); }
HALF_MATH(exp)
HALF_MATH(exp2)
HALF_MATH(log)
HALF_MATH(log2)
HALF_MATH(sqrt)
HALF_MATH(rsqrt)
HALF_MATH(sin)
HALF_MATH(cos)
HALF_MATH(tanh)
HALF_MATH(erf)
HALF_MATH(floor)
HALF_MATH(ceil)
HALF_MATH(rint)
HALF_MATH(trunc)
template <class T> T __habs(T x) { return fabsf(x); }

// Threads take turns, so a plain update is atomic. The last argument is a memory order.
#define ATOMIC(name, result)                                                                       \
  template <class T, class U> T name##Ret(T* address, U given, int = 0, bool gives_value = true) { \
    const emu::Atomic atomic(gives_value);                                                         \
    const T old = *address, value = given;                                                         \
    *address = result;                                                                             \
    return old;                                                                                    \
  }                                                                                                \
  template <class T, class U> void name(T* address, U value, int = 0) { name##Ret(address, value, 0, false); }
ATOMIC(AtomicAdd, old + value)
ATOMIC(AtomicMax, max(old, value))
ATOMIC(AtomicMin, min(old, value))
ATOMIC(AtomicOr, old | value)
ATOMIC(AtomicStore, value)

template <class T> T AtomicLoad(T* address, int = 0) {
  emu::pause();
  const emu::Atomic atomic(true);
  return *address;
}

// The addends come by pointer, or as a vector.
#define ATOMIC_ADDS(N)                                                                                        \
  template <class T, class U> void AtomicAddx##N(T* address, U* values, int = 0) {                            \
    for (int i = 0; i < N; ++i) AtomicAdd(address + i, values[i]);                                            \
  }                                                                                                           \
  template <class T, class U, int M> void AtomicAddx##N(T* address, portable::Vector<U, M> values, int = 0) { \
    if (sizeof(values) == N * sizeof(float) && M == N) AtomicAddx##N(address, reinterpret_cast<U*>(&values)); \
    else AtomicAddx##N(address, reinterpret_cast<T*>(&values));                                               \
  }
ATOMIC_ADDS(2)
ATOMIC_ADDS(4)
