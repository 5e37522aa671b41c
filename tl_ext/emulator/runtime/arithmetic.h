// The mathematical functions that both vendors offer. The fast ones are as exact here as the others.
#pragma once
#include <math.h>

#include "api.h"
#include "library.h"

inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf

#define HALF_MATH(name) \
  template <class T, class... More> T h##name(T x, More... more) { return name##f(x, more...); }
#define HALF_MATHS(a, b, c, d) HALF_MATH(a) HALF_MATH(b) HALF_MATH(c) HALF_MATH(d)
HALF_MATHS(exp, exp2, exp10, pow)
HALF_MATHS(log, log2, log10, log1p)
HALF_MATHS(sqrt, rsqrt, hypot, erf)
HALF_MATHS(sin, cos, tan, atan2)
HALF_MATHS(asin, acos, atan, fmod)
HALF_MATHS(sinh, cosh, tanh, ldexp)
HALF_MATHS(asinh, acosh, atanh, copysign)
HALF_MATHS(floor, ceil, rint, trunc)
HALF_MATH(nearbyint)
template <class T> T hrcp(T x) { return 1 / float(x); }
template <class T> T __habs(T x) { return fabsf(x); }

inline int __popc(uint x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(uint x) { return __builtin_ffs(x); }
inline int __ffsll(uint64_t x) { return __builtin_ffsll(x); }
inline int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }
inline uint __umulhi(uint x, uint y) { return uint64_t(x) * y >> 32; }

#define SAME_BITS(first, First, second, Second)                                               \
  TL_DEVICE Second __##first##_as_##second(First x) { return portable::bit_cast<Second>(x); } \
  TL_DEVICE First __##second##_as_##first(Second x) { return portable::bit_cast<First>(x); }
SAME_BITS(float, float, int, int)
SAME_BITS(float, float, uint, uint)
SAME_BITS(double, double, longlong, long long)
SAME_BITS(half, half_t, short, short)
SAME_BITS(half, half_t, ushort, ushort)
SAME_BITS(bfloat16, bfloat16_t, short, short)
SAME_BITS(bfloat16, bfloat16_t, ushort, ushort)
#undef SAME_BITS

template <class In, class Sum> void DP4A(const In* a, const In* b, Sum* c) {
  const char4 x = *reinterpret_cast<const char4*>(a), y = *reinterpret_cast<const char4*>(b);
  *c = *reinterpret_cast<const int*>(c) + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
}

namespace tl {

template <class T> T RoundTiesAwayFromZero(T x) { return round(double(x)); }

template <class T> bool Any(const T* values, int count) {
  while (count && !*values) ++values, --count;
  return count;
}
template <class T> bool All(const T* values, int count) {
  while (count && *values) ++values, --count;
  return !count;
}

}  // namespace tl
