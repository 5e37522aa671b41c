// CUDA's and HIP's short vectors. The includer defines TL_DEVICE.
#pragma once

using int8_t = __INT8_TYPE__;
using int16_t = __INT16_TYPE__;
using int32_t = __INT32_TYPE__;
using int64_t = __INT64_TYPE__;
using uint8_t = __UINT8_TYPE__;
using uint16_t = __UINT16_TYPE__;
using uint32_t = __UINT32_TYPE__;
using uint64_t = __UINT64_TYPE__;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;

namespace portable {

template <class T, int N> struct Vector;
template <class T> struct Vector<T, 1> {
  T x;
};
template <class T> struct alignas(2 * sizeof(T)) Vector<T, 2> {
  T x, y;
};
template <class T> struct Vector<T, 3> {
  T x, y, z;
};
template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Vector<T, 4> {
  T x, y, z, w;
};

template <class To, class From> TL_DEVICE To bit_cast(const From& from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

template <int bytes> constexpr auto unsigned_of() {
  if constexpr (bytes == 1) return uchar();
  else if constexpr (bytes == 2) return ushort();
  else if constexpr (bytes == 4) return uint();
  else return uint64_t();
}
template <int bytes> using Unsigned = decltype(unsigned_of<bytes>());

// The elements' bytes, one after the other.
template <class V, class E, class... More> TL_DEVICE V packed(E first, More... more) {
  const E elements[] = {first, E(more)...};
  static_assert(sizeof(elements) == sizeof(V), "the elements do not fill the vector");
  return bit_cast<V>(elements);
}

}  // namespace portable

#define PORTABLE_VECTOR(name, T, N)                                                                             \
  using name##N = portable::Vector<T, N>;                                                                       \
  template <class... E> TL_DEVICE name##N make_##name##N(E... e) {                                              \
    if constexpr (sizeof...(E) == N) return {static_cast<T>(e)...};                                             \
    else return portable::packed<name##N>(static_cast<portable::Unsigned<N * sizeof(T) / sizeof...(E)>>(e)...); \
  }
#define PORTABLE_VECTORS(name, T) \
  PORTABLE_VECTOR(name, T, 1) PORTABLE_VECTOR(name, T, 2) PORTABLE_VECTOR(name, T, 3) PORTABLE_VECTOR(name, T, 4)

PORTABLE_VECTORS(char, signed char)
PORTABLE_VECTORS(uchar, uchar)
PORTABLE_VECTORS(short, short)
PORTABLE_VECTORS(ushort, ushort)
PORTABLE_VECTORS(int, int)
PORTABLE_VECTORS(uint, uint)
PORTABLE_VECTORS(longlong, long long)
PORTABLE_VECTORS(ulonglong, unsigned long long)
PORTABLE_VECTORS(float, float)
PORTABLE_VECTORS(double, double)

template <class... E> TL_DEVICE uint make_uint(E... bytes) { return portable::packed<uint>(uchar(bytes)...); }
template <class... E> TL_DEVICE int make_int(E... bytes) { return make_uint(bytes...); }

using dim3 = uint3;
