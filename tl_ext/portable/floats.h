// Floats of 4, 8 and 16 bits. They round to the nearest, and ties to even.
#pragma once
#include "vectors.h"

namespace portable {

// What the highest codes mean: infinity and NaNs, a single NaN, numbers with NaN in the place of -0, or numbers.
enum class Top { ieee, nan, fnuz, finite };

template <int Exponent, int Mantissa, Top top> struct Format {
  static constexpr uint sign = 1u << (Exponent + Mantissa), one = 1u << Mantissa;
  static constexpr int bias = (1 << (Exponent - 1)) - (top != Top::fnuz);
  static constexpr uint largest = sign - 1 - (top == Top::ieee ? one : top == Top::nan);

  static TL_DEVICE float decode(uint bits) {
    const uint code = bits & (sign - 1), exponent = code / one;
    if (top == Top::fnuz ? bits == sign : code > largest + (top == Top::ieee)) return __builtin_nanf("");
    const float significand = exponent ? one + code % one : code;
    const float size = __builtin_ldexpf(significand, int(exponent ? exponent : 1) - bias - Mantissa);
    return (bits & sign ? -1 : 1) * (code > largest ? __builtin_inff() : size);
  }

  // Both vendors' conversions to 8 bits or fewer saturate.
  static TL_DEVICE uint encode(float value) {
    if (value != value) return top == Top::fnuz ? sign : sign - 1;
    const float size = __builtin_fabsf(value);
    const int scale = int(bit_cast<uint>(size) >> 23) - 127, exponent = scale < 1 - bias ? 1 - bias : scale;
    uint code = largest + 1;
    if (size != __builtin_inff()) {
      code = (exponent + bias - 1) * one + uint(__builtin_rintf(__builtin_ldexpf(size, Mantissa - exponent)));
    }
    if (code > largest) code = largest + (sign > 0x80);
    return __builtin_signbit(value) && (code || top != Top::fnuz) ? code | sign : code;
  }
};

using Half = Format<5, 10, Top::ieee>;
using Bfloat = Format<8, 7, Top::ieee>;
using E4M3 = Format<4, 3, Top::nan>;
using E5M2 = Format<5, 2, Top::ieee>;
using E4M3FNUZ = Format<4, 3, Top::fnuz>;
using E5M2FNUZ = Format<5, 2, Top::fnuz>;
using E2M1 = Format<2, 1, Top::finite>;

// Powers of two, without a sign. A conversion rounds the size up.
struct E8M0 {
  static TL_DEVICE float decode(uint bits) {
    return bits == 255 ? __builtin_nanf("") : __builtin_ldexpf(1, int(bits) - 127);
  }
  static TL_DEVICE uint encode(float value) {
    const uint size = bit_cast<uint>(value) & 0x7FFFFFFF, code = size <= 0x400000 ? 0 : (size + 0x7FFFFF) >> 23;
    return value != value ? 255 : code < 254 ? code : 254;
  }
};

// Of the two nearest floats, the one with an odd mantissa. Rounding that to fewer bits is like rounding `value` once.
TL_DEVICE float to_odd(double value) {
  const float near = value;
  if (near == value || value != value) return near;
  return bit_cast<float>((bit_cast<uint>(near) - (__builtin_fabsf(near) > __builtin_fabs(value))) | 1);
}

// The same for the exact sum of two doubles.
TL_DEVICE double sum_to_odd(double x, double y) {
  const double sum = x + y, y_in_sum = sum - x, error = (x - (sum - y_in_sum)) + (y - y_in_sum);
  if (error == 0 || error != error) return sum;
  return bit_cast<double>((bit_cast<uint64_t>(sum) - ((error < 0) != (sum < 0))) | 1);
}

// x y + z, rounded once.
template <class T> TL_DEVICE T fused(T x, T y, T z) {
  if constexpr (sizeof(T) == sizeof(float)) return __builtin_fmaf(x, y, z);
  else return to_odd(sum_to_odd(double(x) * double(y), double(z)));
}

template <class F, class Bits> struct Small {
  Bits bits;

  Small() = default;
  template <class T, class = decltype(float(*static_cast<T*>(nullptr)))>
  TL_DEVICE Small(T value) : bits(F::encode(float(value))) {}
  TL_DEVICE operator float() const { return F::decode(bits); }
  TL_DEVICE Small operator-() const { return -float(*this); }

  // CUTLASS's names.
  static TL_DEVICE Small bitcast(Bits bits) { return bit_cast<Small>(bits); }
  TL_DEVICE Bits raw() const { return bits; }
  TL_DEVICE Small to_half() const { return *this; }
  TL_DEVICE Small to_nv_bfloat16() const { return *this; }
};

// Templates, so that they match only where both sides are already of one small type.
#define PORTABLE_ARITHMETIC(op)                                                                        \
  template <class F, class B> TL_DEVICE Small<F, B> operator op(Small<F, B> x, Small<F, B> y) {        \
    return float(x) op float(y);                                                                       \
  }                                                                                                    \
  template <class F, class B, class T> TL_DEVICE Small<F, B>& operator op## = (Small<F, B> & x, T y) { \
    return x = x op y;                                                                                 \
  }
PORTABLE_ARITHMETIC(+)
PORTABLE_ARITHMETIC(-)
PORTABLE_ARITHMETIC(*)
PORTABLE_ARITHMETIC(/)

}  // namespace portable

#ifdef __HIP_DEVICE_COMPILE__
using half_t = _Float16;
using bfloat16_t = __bf16;
#else
using half_t = portable::Small<portable::Half, ushort>;
using bfloat16_t = portable::Small<portable::Bfloat, ushort>;
#endif
using half = half_t;
using half2 = portable::Vector<half_t, 2>;

#ifdef __gfx942__
using fp8_e4_t = portable::Small<portable::E4M3FNUZ, uchar>;
using fp8_e5_t = portable::Small<portable::E5M2FNUZ, uchar>;
#else
using fp8_e4_t = portable::Small<portable::E4M3, uchar>;
using fp8_e5_t = portable::Small<portable::E5M2, uchar>;
#endif
using fp8_e8_t = portable::Small<portable::E8M0, uchar>;

#define PORTABLE_FP8_VECTOR(name, N, ...)                                        \
  using name##_##N##_t = portable::Vector<__VA_ARGS__>;                          \
  template <class... E> TL_DEVICE name##_##N##_t make_##name##_##N##_t(E... e) { \
    return portable::packed<name##_##N##_t>(e...);                               \
  }
#define PORTABLE_FP8_VECTORS(name)             \
  PORTABLE_FP8_VECTOR(name, 2, name##_t, 2)    \
  PORTABLE_FP8_VECTOR(name, 4, name##_t, 4)    \
  PORTABLE_FP8_VECTOR(name, 8, name##_4_t, 2)  \
  PORTABLE_FP8_VECTOR(name, 16, name##_8_t, 2) \
  PORTABLE_FP8_VECTOR(name, 32, name##_16_t, 2)
PORTABLE_FP8_VECTORS(fp8_e4)
PORTABLE_FP8_VECTORS(fp8_e5)
PORTABLE_FP8_VECTORS(fp8_e8)

template <class T> TL_DEVICE uint __pack_half2(T low, T high) { return portable::packed<uint>(low, high); }
template <class T> TL_DEVICE uint __pack_bfloat162(T low, T high) { return portable::packed<uint>(low, high); }
