// CUDA's and TileLang's conversions, and the arithmetic that is named after one of PTX's instructions.
#pragma once
#include "device.h"
#include "ptx.h"

#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")

using tfloat32_t = float;
using __half = half_t;
using __half2 = half2;
using nv_bfloat16 = bfloat16_t;
using __nv_bfloat16 = bfloat16_t;
using __nv_bfloat162 = portable::Vector<bfloat16_t, 2>;
using nv_bfloat162 = __nv_bfloat162;
using __nv_fp8_storage_t = uchar;
using __nv_fp8x2_storage_t = ushort;
using __nv_fp8x4_storage_t = uint;
using __nv_fp4_storage_t = uchar;
using __nv_fp4x2_storage_t = uchar;
using __nv_fp4x4_storage_t = ushort;
enum { __NV_SATFINITE, __NV_E4M3, __NV_E5M2 };

namespace cutlass {
using ::bfloat16_t;
using ::half_t;
}  // namespace cutlass

namespace emu {

template <class To, class From> TL_DEVICE portable::Vector<To, 2> converted(portable::Vector<From, 2> pair) {
  return {To(pair.x), To(pair.y)};
}

}  // namespace emu

// ---- Conversions

#define SIXTEEN_BITS(name, T)                                                                                    \
  TL_DEVICE T __float2##name(float x) { return x; }                                                              \
  TL_DEVICE T __float2##name##_rn(float x) { return x; }                                                         \
  TL_DEVICE T __int2##name##_rn(int x) { return portable::to_odd(x); }                                           \
  TL_DEVICE float __##name##2float(T x) { return x; }                                                            \
  TL_DEVICE portable::Vector<T, 2> __float22##name##2_rn(float2 v) { return emu::converted<T>(v); }              \
  TL_DEVICE portable::Vector<T, 2> __floats2##name##2_rn(float x, float y) { return {x, y}; }                    \
  TL_DEVICE portable::Vector<T, 2> __float2##name##2_rn(float x) { return {x, x}; }                              \
  TL_DEVICE portable::Vector<T, 2> __halves2##name##2(T x, T y) { return {x, y}; }                               \
  TL_DEVICE portable::Vector<T, 2> __##name##2##name##2(T x) { return {x, x}; }                                  \
  TL_DEVICE float2 __##name##22float2(portable::Vector<T, 2> v) { return emu::converted<float>(v); }             \
  TL_DEVICE T __low2##name(portable::Vector<T, 2> v) { return v.x; }                                             \
  TL_DEVICE T __high2##name(portable::Vector<T, 2> v) { return v.y; }                                            \
  TL_DEVICE float __low2float(portable::Vector<T, 2> v) { return v.x; }                                          \
  TL_DEVICE float __high2float(portable::Vector<T, 2> v) { return v.y; }                                         \
  inline T __tl_cvt_fp8_to_##name(uchar bits, int format) { return __tl_cvt_fp8x2_to_float2(bits, format).x; }   \
  inline uchar __tl_cvt_##name##_to_fp8(T x, int format) { return __nv_cvt_float2_to_fp8x2({x, 0}, 0, format); } \
  inline ushort __tl_cvt_##name##2_to_fp8x2(portable::Vector<T, 2> v, int format) {                              \
    return __nv_cvt_float2_to_fp8x2(emu::converted<float>(v), 0, format);                                        \
  }

TL_DEVICE ushort __nv_cvt_float2_to_fp8x2(float2 v, int, int format) {
  return format == __NV_E4M3 ? portable::packed<ushort>(fp8_e4_t(v.x), v.y)
                             : portable::packed<ushort>(fp8_e5_t(v.x), v.y);
}
TL_DEVICE float2 __tl_cvt_fp8x2_to_float2(ushort bits, int format) {
  if (format == __NV_E4M3) return {portable::E4M3::decode(bits % 256), portable::E4M3::decode(bits / 256)};
  return {portable::E5M2::decode(bits % 256), portable::E5M2::decode(bits / 256)};
}
SIXTEEN_BITS(half, half_t)
SIXTEEN_BITS(bfloat16, bfloat16_t)
#undef SIXTEEN_BITS

TL_DEVICE uint __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) { return __pack_bfloat162(low, high); }
TL_DEVICE half2 __tl_cvt_fp8x2_to_half2(ushort bits, int format) {
  return emu::converted<half_t>(__tl_cvt_fp8x2_to_float2(bits, format));
}
#define FP8_TO_BFLOAT(name, Pair)                                      \
  inline nv_bfloat162 __tl_cvt_##name##x2_to_bfloat162(ushort bits) {  \
    return emu::converted<bfloat16_t>(portable::bit_cast<Pair>(bits)); \
  }
FP8_TO_BFLOAT(e4m3, fp8_e4_2_t)
FP8_TO_BFLOAT(e5m2, fp8_e5_2_t)
FP8_TO_BFLOAT(e8m0, fp8_e8_2_t)
#define TO_E8M0(name, Pair)                                                                  \
  inline ushort __tl_cvt_##name##_to_e8m0x2(Pair v) {                                        \
    return portable::packed<ushort>(fp8_e8_t(portable::to_odd(v.x)), portable::to_odd(v.y)); \
  }
TO_E8M0(bfloat162, nv_bfloat162)
TO_E8M0(float2, float2)
TO_E8M0(double2, double2)

inline uchar __tl_cvt_e2m1_to_e4m3(uchar code) { return fp8_e4_t(fp4_e2_t(code)).raw(); }
inline ushort __tl_cvt_e2m1x2_to_e4m3x2(uchar codes) {
  return __tl_cvt_e2m1_to_e4m3(codes % 16) | __tl_cvt_e2m1_to_e4m3(codes / 16) << 8;
}
inline uint __tl_cvt_e2m1x4_to_e4m3x4(ushort codes) {
  return __tl_cvt_e2m1x2_to_e4m3x2(codes % 256) | __tl_cvt_e2m1x2_to_e4m3x2(codes / 256) << 16;
}

// ---- Those that are one instruction. After its name come its type, its source's type and its modifiers.

#define INSTRUCTION(name, Result, Operand, instruction, ...)                                    \
  template <class... Given> Result name(Given... operands) {                                    \
    using namespace emu::ptx;                                                                   \
    return as<Result>(emu::ptx::instruction(form<__VA_ARGS__>, bits_of(Operand(operands))...)); \
  }
#define ROUNDED(suffix, mode)                                           \
  INSTRUCTION(__fadd_##suffix, float, float, add, f32, f32, mode)       \
  INSTRUCTION(__fsub_##suffix, float, float, sub, f32, f32, mode)       \
  INSTRUCTION(__fmul_##suffix, float, float, mul, f32, f32, mode)       \
  INSTRUCTION(__fdiv_##suffix, float, float, div, f32, f32, mode)       \
  INSTRUCTION(__fmaf_##suffix, float, float, fma, f32, f32, mode)       \
  INSTRUCTION(__frcp_##suffix, float, float, rcp, f32, f32, mode)       \
  INSTRUCTION(__fsqrt_##suffix, float, float, sqrt, f32, f32, mode)     \
  INSTRUCTION(__int2float_##suffix, float, int, cvt, f32, s32, mode)    \
  INSTRUCTION(__uint2float_##suffix, float, uint, cvt, f32, u32, mode)  \
  INSTRUCTION(__float2int_##suffix, int, float, cvt, s32, f32, mode##i) \
  INSTRUCTION(__float2uint_##suffix, uint, float, cvt, u32, f32, mode##i)
#define DIRECTED(suffix, mode)                                           \
  ROUNDED(suffix, mode)                                                  \
  INSTRUCTION(__float2half_##suffix, half_t, float, cvt, f16, f32, mode) \
  INSTRUCTION(__float2bfloat16_##suffix, bfloat16_t, float, cvt, bf16, f32, mode)
ROUNDED(rn, rn)
DIRECTED(rz, rz)
DIRECTED(rd, rm)
DIRECTED(ru, rp)
#undef DIRECTED
#undef ROUNDED
INSTRUCTION(__frsqrt_rn, float, float, rsqrt, f32, f32)
INSTRUCTION(__fdividef, float, float, div, f32, f32, approx)
INSTRUCTION(__brev, uint, uint, brev, b32, b32)
INSTRUCTION(__funnelshift_l, uint, uint, shf, b32, b32, l, wrap)
INSTRUCTION(__funnelshift_r, uint, uint, shf, b32, b32, r, wrap)

inline uint __byte_perm(uint x, uint y, uint choice) { return emu::ptx::prmt({}, x, y, choice & 0x7777); }
inline int __dp4a(int x, int y, int sum) { return emu::ptx::dp4a(emu::ptx::form<emu::ptx::s32>, x, y, sum); }
inline uint __dp4a(uint x, uint y, uint sum) { return emu::ptx::dp4a(emu::ptx::form<emu::ptx::u32>, x, y, sum); }

inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dsub_rn(double x, double y) { return x - y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dsqrt_rn(double x) { return sqrt(x); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

// On the four bytes of a word.
#define BYTEWISE(name, Bytes, result)                                                              \
  inline uint name(uint first, uint second) {                                                      \
    const auto a = portable::bit_cast<Bytes>(first), b = portable::bit_cast<Bytes>(second);        \
    const auto each = [](int x, int y) { return uchar(result); };                                  \
    return portable::packed<uint>(each(a.x, b.x), each(a.y, b.y), each(a.z, b.z), each(a.w, b.w)); \
  }
BYTEWISE(__vadd4, uchar4, x + y)
BYTEWISE(__vsub4, uchar4, x - y)
BYTEWISE(__vaddss4, char4, min(max(x + y, -128), 127))
BYTEWISE(__vsubss4, char4, min(max(x - y, -128), 127))
#undef BYTEWISE

// On 16-bit floats, and pairs of them.
#define HALVES(name, suffix, result)                                            \
  template <class T> TL_DEVICE T __h##name##suffix(T x, T y) { return result; } \
  template <class Pair> TL_DEVICE Pair __h##name##2##suffix(Pair x, Pair y) {   \
    return {__h##name##suffix(x.x, y.x), __h##name##suffix(x.y, y.y)};          \
  }
HALVES(add, , x + y)
HALVES(sub, , x - y)
HALVES(mul, , x* y)
HALVES(div, , x / y)
HALVES(add, _rn, x + y)
HALVES(sub, _rn, x - y)
HALVES(mul, _rn, x* y)
HALVES(max, , max(x, y))
HALVES(min, , min(x, y))
HALVES(max, _nan, tl::MaxOpNan()(x, y))
HALVES(min, _nan, tl::MinOpNan()(x, y))
#undef HALVES
#define __hfma2 tl::fma2
#define __habs2 tl::abs2
template <class T> T __hfma(T x, T y, T z) { return portable::fused(x, y, z); }
template <class T> T __hneg(T x) { return -x; }

namespace tl {

template <class T> TL_DEVICE T fast_max(T x, T y) { return max(x, y); }
template <class T> TL_DEVICE T fast_min(T x, T y) { return min(x, y); }
inline float fast_rcp(float x) { return flushed(1 / flushed(x)); }
template <class Pair> Pair max2_nan(Pair x, Pair y) { return __hmax2_nan(x, y); }
template <class Pair> Pair min2_nan(Pair x, Pair y) { return __hmin2_nan(x, y); }

// The lesser size, with the product of the signs.
template <class T> T clamp_symmetric(T x, T limit) {
  return x != x || limit != limit ? NAN
                                  : copysignf(fminf(fabsf(x), fabsf(limit)), copysignf(1, x) * copysignf(1, limit));
}
template <class Pair> Pair clamp_symmetric2(Pair x, Pair limit) {
  return {clamp_symmetric(x.x, limit.x), clamp_symmetric(x.y, limit.y)};
}

template <bool saturates> float __tl_cvt_f32_to_tf32_rn(float x) {
  using namespace emu::ptx;
  return as<float>(cvt(saturates ? form<tf32, f32, rn, satfinite> : form<tf32, f32, rn>, bits_of(x)));
}
TL_DEVICE float2 __tl_cvt_bf16x2_to_f32x2(nv_bfloat162 v) { return {v.x, v.y}; }

template <class V, class... E> TL_DEVICE V make_vec(E... elements) { return portable::packed<V>(elements...); }
template <class V, class E> TL_DEVICE V broadcast(E element) {
  E elements[sizeof(V) / sizeof(E)];
  for (E& each : elements) each = element;
  return portable::bit_cast<V>(elements);
}
template <class T> TL_DEVICE T from_uint1(uint1 word) { return portable::bit_cast<T>(word); }
template <class T> TL_DEVICE uint1 to_uint1(T pair) { return portable::bit_cast<uint1>(pair); }
TL_DEVICE uint1 pack_half2(half_t low, half_t high) { return {__pack_half2(low, high)}; }
template <class... E> TL_DEVICE unsigned long long pack_float16x4(E... e) {
  return portable::packed<uint64_t>(half_t(e)...);
}
template <class... E> TL_DEVICE unsigned long long pack_bfloat16x4(E... e) {
  return portable::packed<uint64_t>(bfloat16_t(e)...);
}

// Reductions of two values at once.
template <class Op, class T> struct OnPairs {
  template <class Word> Word operator()(Word first, Word second) const {
    const auto x = portable::bit_cast<portable::Vector<T, 2>>(first),
               y = portable::bit_cast<portable::Vector<T, 2>>(second);
    return portable::packed<Word>(Op()(x.x, y.x), Op()(x.y, y.y));
  }
};
#define ON_PAIRS(Op)                           \
  using Op##_fp16x2 = OnPairs<Op, half_t>;     \
  using Op##_bf16x2 = OnPairs<Op, bfloat16_t>; \
  using Op##_f32x2 = OnPairs<Op, float>;
ON_PAIRS(SumOp)
ON_PAIRS(MaxOp)
ON_PAIRS(MinOp)
ON_PAIRS(MaxOpNan)
ON_PAIRS(MinOpNan)

}  // namespace tl

template <class T> TL_DEVICE uint pack_b8x4(T x, T y, T z, T w) { return portable::packed<uint>(x, y, z, w); }
