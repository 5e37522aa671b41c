// Elements of 4 bits.
#pragma once
#include "api.h"

namespace emu {

// The half that a store keeps is no input of the kernel's, and may be unset.
[[gnu::noinline, gnu::no_sanitize_thread]] inline uchar unseen(const uchar* byte) { return *byte; }

inline void set_nibble(void* bytes, long index, uint value) {
  uchar* byte = static_cast<uchar*>(bytes) + (index >> 1);
  *byte = index % 2 ? unseen(byte) % 16 | value % 16 * 16 : unseen(byte) / 16 * 16 | value % 16;
}

}  // namespace emu

inline int8_t tl_pack_int4x2(int low, int high) { return (low & 15) | high << 4; }
inline uint8_t tl_pack_uint4x2(uint low, uint high) { return tl_pack_int4x2(low, high); }
inline int tl_int4_packed_load(const void* bytes, int index) { return (emu::nibble(bytes, index) + 8) % 16 - 8; }
inline uint tl_uint4_packed_load(const void* bytes, int index) { return emu::nibble(bytes, index); }
#define tl_int4_packed_store emu::set_nibble
#define tl_uint4_packed_store emu::set_nibble

// Alone, it takes a byte.
struct fp4_e2_t {
  uchar __x;

  fp4_e2_t() = default;
#ifdef __CUDA_ARCH__
  fp4_e2_t(uchar code) : __x(code) {}  // As in TileLang, a byte is a code and no number.
#endif
  template <class T, class = decltype(float(*static_cast<T*>(nullptr)))>
  fp4_e2_t(T value) : __x(portable::E2M1::encode(portable::to_odd(double(value)))) {}
  operator float() const { return portable::E2M1::decode(__x % 16); }
  static fp4_e2_t from_bits(uchar code) { return portable::bit_cast<fp4_e2_t>(code); }
};

struct fp4_e2_2_t {
  uchar __x;

  fp4_e2_t x() const { return fp4_e2_t::from_bits(__x % 16); }
  fp4_e2_t y() const { return fp4_e2_t::from_bits(__x / 16); }
  void set_x(fp4_e2_t value) { emu::set_nibble(this, 0, value.__x); }
  void set_y(fp4_e2_t value) { emu::set_nibble(this, 1, value.__x); }
};

struct float4_e2m1_unpacked_t {
  uchar __x;
};

inline fp4_e2_t tl_fp4_packed_load(const void* bytes, int index) {
  return fp4_e2_t::from_bits(emu::nibble(bytes, index));
}
inline void tl_fp4_packed_store(void* bytes, int index, fp4_e2_t value) { emu::set_nibble(bytes, index, value.__x); }
inline fp4_e2_t __tl_float_to_fp4(float value) { return value; }

namespace tl {

template <class V, class... E> V make_fp4_vec(E... given) {
  static_assert(sizeof...(E) == 2 * sizeof(V), "the elements do not fill the vector");
  V vector;
  int index = 0;
  (tl_fp4_packed_store(&vector, index++, given), ...);
  return vector;
}

}  // namespace tl

#define FP4_MAKER(N) \
  template <class... E> fp4_e2_##N##_t make_fp4_e2_##N##_t(E... e) { return tl::make_fp4_vec<fp4_e2_##N##_t>(e...); }
#define FP4_VECTOR(N, halved)                                      \
  using fp4_e2_##N##_t = portable::Vector<fp4_e2_##halved##_t, 2>; \
  FP4_MAKER(N)
FP4_MAKER(2)
FP4_VECTOR(4, 2)
FP4_VECTOR(8, 4)
FP4_VECTOR(16, 8)
FP4_VECTOR(32, 16)
FP4_VECTOR(64, 32)

// HIP's source holds a pair of 16-bit floats in a word.
#ifdef __CUDA_ARCH__
#define PAIR_OF_16_BITS(T) portable::Vector<T, 2>
#else
#define PAIR_OF_16_BITS(T) uint1
#endif
#define FP4_PAIRS(name, T, Pair)                                                       \
  inline Pair __tl_cvt_fp4x2_to_##name(uchar codes) {                                  \
    return portable::packed<Pair>(T(fp4_e2_2_t{codes}.x()), T(fp4_e2_2_t{codes}.y())); \
  }                                                                                    \
  inline uchar __tl_cvt_##name##_to_fp4x2(Pair pair) {                                 \
    const auto values = portable::bit_cast<portable::Vector<T, 2>>(pair);              \
    return make_fp4_e2_2_t(values.x, values.y).__x;                                    \
  }
FP4_PAIRS(half2, half_t, PAIR_OF_16_BITS(half_t))
FP4_PAIRS(bfloat162, bfloat16_t, PAIR_OF_16_BITS(bfloat16_t))
FP4_PAIRS(float2, float, float2)
FP4_PAIRS(double2, double, double2)
