// The instructions that ptx.py turns inline assembly into. A register is 64 bits, of which an instruction reads the
// lowest. A signed result comes sign-extended.
#pragma once
#include "api.h"
#include "atomics.h"

namespace emu::ptx {

using Bits = uint64_t;
constexpr Bits unset = -1;

// clang-format off
enum Kind {
  pred, b8, b16, b32, b64, u8, u16, u32, u64, s8, s16, s32, s64,
  f64, f32, tf32, f16, bf16, f16x2, bf16x2, e4m3x2, e5m2x2, e2m1x2, ue8m0x2,
};
enum Modifier {
  rn, rna, rz, rm, rp, rni, rzi, rmi, rpi, approx, full, ftz, sat, satfinite, relu, NaN, xorsign,
  lo, hi, wide, l, r, wrap, clamp, shiftamt, up, down, bfly, idx,
  eq, ne, lt, le, gt, ge, ls, hs, equ, neu, ltu, leu, gtu, geu, num, nan,
};
// clang-format on

// What follows an instruction's name. Only cvt and dp4a have a second type.
struct Form {
  Kind type, source;
  uint64_t modifiers;

  bool has(Modifier modifier) const { return modifiers >> modifier & 1; }
};
template <Kind type, Kind source = type, Modifier... modifiers>
constexpr Form form{type, source, (0 | ... | (1ul << modifiers))};

// ---- ptx.cpp

using Unary = Bits(const Form&, Bits);
using Binary = Bits(const Form&, Bits, Bits);
using Ternary = Bits(const Form&, Bits, Bits, Bits);
using Quaternary = Bits(const Form&, Bits, Bits, Bits, Bits);

Unary mov, not_, cnot, popc, clz, brev, bfind, abs, neg, rcp, sqrt, rsqrt, ex2, lg2, sin, cos, tanh, cvt;
Binary and_, or_, xor_, shl, shr, add, sub, mul, div, rem, min, max, copysign, setp, exch;
Ternary prmt, shf, bfe, mad, fma, dp4a, selp;
Quaternary lop3, bfi;
// Two floats to a pair, with the first in the high half.
Bits cvt(const Form&, Bits, Bits);
// The lane that shfl.sync reads, or -1 if that is out of range.
int source_lane(const Form&, int lane, Bits b, Bits c);

// An address in shared memory has its buffer's number above its offset, where a GPU has the block's rank.
uint to_shared(const void* pointer);
void* from_shared(uint address);
void* from_global(Bits address);

// ---- Operands, and accesses, which the kernel itself must make for the runtime to see them.

template <class T> auto bits_of(T value) -> decltype(Bits(~value)) { return value; }
template <class T, class... None> Bits bits_of(T value, None...) {
  return portable::bit_cast<portable::Unsigned<sizeof(T)>>(value);
}
template <class T> T as(Bits bits) { return portable::bit_cast<T>(portable::Unsigned<sizeof(T)>(bits)); }
template <class T> void assign(T& variable, Bits bits) { variable = as<T>(bits); }

template <class T, int N> struct alignas(N * sizeof(T)) Run {
  T at[N];
};
template <class T, int N> Run<T, N> load(const void* address, bool is_atomic) {
  const auto* run = static_cast<const Run<T, N>*>(address);
  return is_atomic ? AtomicLoad(run) : *run;
}
template <class T, class... Value> void store(void* address, bool is_atomic, Value... values) {
  const Run<T, sizeof...(values)> run{{T(values)...}};
  auto* target = static_cast<Run<T, sizeof...(values)>*>(address);
  if (is_atomic) AtomicStore(target, run);
  else *target = run;
}
template <class T> Bits reduce(void* address, bool gives_value, Binary* operation, const Form& form, Bits value) {
  return update(static_cast<T*>(address), gives_value, [&](T old) { return T(operation(form, old, value)); });
}

inline void copy(void* shared, const void* global, int bytes, int present) {
  if (present && present != bytes) unsupported("a cp.async that fills a part of its bytes with zeros");
  copy_async(shared, global, bytes, present);
}

}  // namespace emu::ptx
