// T.print and T.device_assert, in TileLang's words.
#pragma once
#include "api.h"

namespace emu {

template <class T> constexpr const char* type_name = nullptr;
#define TYPE_NAME(T, name) template <> inline constexpr const char* type_name<T> = name;
#define TYPE_NAMES(a, b, c, d) TYPE_NAME(a, #a) TYPE_NAME(b, #b) TYPE_NAME(c, #c) TYPE_NAME(d, #d)
TYPE_NAMES(bool, char, signed char, unsigned char)
TYPE_NAMES(short, unsigned short, int, uint)
TYPE_NAMES(long, long long, float, double)
TYPE_NAMES(half_t, bfloat16_t, fp8_e4_t, fp8_e5_t)
TYPE_NAME(unsigned long, "ulong")
#undef TYPE_NAMES
#undef TYPE_NAME

inline void print_place(const char* message) {
  print("msg='%s' BlockIdx=(%d, %d, %d), ThreadIdx=(%d, %d, %d)", message, blockIdx.x, blockIdx.y, blockIdx.z,
        threadIdx.x, threadIdx.y, threadIdx.z);
}

template <class T> void print_value(T value) {
  if constexpr (!type_name<T>) unsupported("T.print of this type");
  else if constexpr (__is_same(T, bool)) print("dtype=bool value=%s\n", value ? "true" : "false");
  else if constexpr (requires { ~value; })
    print(T(-1) < 0 ? "dtype=%s value=%ld\n" : "dtype=%s value=%lu\n", type_name<T>, long(value));
  else print("dtype=%s value=%f\n", type_name<T>, double(value));
}

}  // namespace emu

inline void debug_print_msg(const char* message) { emu::print_place(message), emu::print("\n"); }
template <class T> void debug_print_var(const char* message, T value) {
  emu::print_place(message), emu::print(": "), emu::print_value(value);
}
template <class T> void debug_print_buffer_value(const char* message, const char* buffer, int index, T value) {
  emu::print_place(message), emu::print(": buffer=%s, index=%d, ", buffer, index), emu::print_value(value);
}

inline void device_assert_with_msg(bool holds, const char* message) {
  if (!holds) emu::trap(message);
}
inline void device_assert(bool holds) { device_assert_with_msg(holds, ""); }
inline void __trap() { device_assert(false); }
