// PTX's instructions on a thread's registers, as its manual states them. The approximate ones are rounded exactly.
#include "ptx.h"

#include "runtime.h"

namespace emu::ptx {
namespace {

using Wide = __int128;

// ---- Integers

int width(Kind kind) { return kind == pred ? 1 : 8 << (kind - b8) % 4; }
bool is_float(Kind kind) { return kind >= f64; }
bool is_signed(Kind kind) { return s8 <= kind && kind <= s64; }
Bits ones(int count) { return count < 64 ? (1ul << count) - 1 : -1; }

Wide number(Kind kind, Bits bits) {
  const int rest = 64 - width(kind);
  return is_signed(kind) ? Wide(int64_t(bits << rest) >> rest) : Wide(bits << rest >> rest);
}

Wide clamped(Kind kind, Wide value) {
  const Wide most = ones(width(kind) - is_signed(kind)), least = is_signed(kind) ? -most - 1 : 0;
  return value < least ? least : value > most ? most : value;
}

Bits integer(const Form& form, Wide value) {
  return number(form.type, form.has(sat) ? clamped(form.type, value) : value);
}

// The part of a product that mul and mad keep.
Bits product(const Form& form, Bits a, Bits b) {
  const unsigned __int128 whole = static_cast<unsigned __int128>(number(form.type, a)) * number(form.type, b);
  return whole >> (form.has(hi) ? width(form.type) : 0);
}
Kind product_kind(const Form& form) { return Kind(form.type + form.has(wide)); }

// ---- Floats

struct Floats {
  int bits, count, mantissa, least_exponent;
  float (*decode)(uint);
  uint (*encode)(float);
  uint largest;

  double at(Bits word, int index) const { return decode(word >> index * bits & ones(bits)); }
};

template <class F> Floats floats_in(int count) {
  return {__builtin_ctz(F::sign) + 1, count, __builtin_ctz(F::one), 1 - F::bias, F::decode, F::encode, F::largest};
}

const Floats& floats_of(Kind kind) {
  using namespace portable;
  const auto decode = [](uint bits) { return bit_cast<float>(bits); };
  const auto encode = [](float value) { return value != value ? 0x7FFFFFFF : bit_cast<uint>(value); };
  static const Floats all[] = {{32, 1, 23, -126, decode, encode, 0x7F7FFFFF},
                               {32, 1, 10, -126, decode, encode, 0x7F7FE000},
                               floats_in<Half>(1),
                               floats_in<Bfloat>(1),
                               floats_in<Half>(2),
                               floats_in<Bfloat>(2),
                               floats_in<E4M3>(2),
                               floats_in<E5M2>(2),
                               floats_in<E2M1>(2),
                               {8, 2, 0, -127, E8M0::decode, E8M0::encode, 254}};
  return all[kind - f32];
}

double to_integer(const Form& form, double x) {
  if (form.has(rz) || form.has(rzi)) return __builtin_trunc(x);
  if (form.has(rm) || form.has(rmi)) return __builtin_floor(x);
  if (form.has(rp) || form.has(rpi)) return __builtin_ceil(x);
  return form.has(rna) ? __builtin_round(x) : __builtin_rint(x);
}

// cvt's .ftz is for f32 alone.
double flushed(const Form& form, Kind kind, double x) {
  if (!form.has(ftz) || kind == f64 || (form.type != form.source && kind != f32)) return x;
  return __builtin_fabs(x) < __builtin_ldexp(1, floats_of(kind).least_exponent) ? __builtin_copysign(0, x) : x;
}

double source(const Form& form, Bits word, int index = 0) {
  return form.source == f64 ? as<double>(word) : flushed(form, form.source, floats_of(form.source).at(word, index));
}

// `x` is exact, or rounded to an odd double.
Bits rounded(const Form& form, double x) {
  if (form.has(sat)) x = x > 1 ? 1 : x > 0 ? x : 0;
  if (form.has(relu) && x <= 0) x = 0;
  if (form.type == f64) return bits_of(x);
  const Floats& to = floats_of(form.type);
  if (form.type == ue8m0x2) x = __builtin_fabs(x);
  const bool is_finite = __builtin_isfinite(x);
  if (is_finite && x) {
    const int exponent = __builtin_ilogb(x),
              step = (exponent < to.least_exponent ? to.least_exponent : exponent) - to.mantissa;
    x = __builtin_ldexp(to_integer(form, __builtin_ldexp(x, -step)), step);
  }
  if (const double largest = to.decode(to.largest); __builtin_fabs(x) > largest) {
    const bool stays = form.has(satfinite) || (is_finite && (form.has(rz) || form.has(x > 0 ? rm : rp)));
    x = __builtin_copysign(stays ? largest : __builtin_inf(), x);
  }
  return to.encode(flushed(form, form.type, x));
}

template <class Function, class... Word> Bits each_float(const Form& form, Function function, Word... words) {
  const Bits low = rounded(form, function(source(form, words)...));
  if (form.type == f64 || floats_of(form.type).count == 1) return low;
  return low | rounded(form, function(source(form, words, 1)...)) << floats_of(form.type).bits;
}

double sum(const Form& form, double x, double y) {
  if (form.type == f64) return x + y;
  return form.has(rm) ? -portable::sum_to_odd(-x, -y) : portable::sum_to_odd(x, y);  // 1 - 1 is -0 there.
}

Bits extreme(const Form& form, Bits a, Bits b, bool is_max) {
  if (!is_float(form.type)) return number(form.type, (number(form.type, a) < number(form.type, b)) == is_max ? b : a);
  const auto pick = [&](double x, double y) {
    const double sign = __builtin_copysign(1, x) * __builtin_copysign(1, y);
    if (form.has(xorsign)) x = __builtin_fabs(x), y = __builtin_fabs(y);
    const bool is_less = x < y || (x == y && __builtin_signbit(x));
    const double picked = x != x              ? (form.has(NaN) ? x : y)
                          : y != y            ? (form.has(NaN) ? y : x)
                          : is_less == is_max ? y
                                              : x;
    return form.has(xorsign) ? sign * picked : picked;
  };
  return each_float(form, pick, a, b);
}

template <class T> bool compare(const Form& form, T x, T y) {
  const auto any = [&](auto... modifiers) { return (form.has(modifiers) || ...); };
  if (x < y) return any(lt, le, ne, lo, ls, ltu, leu, neu, num);
  if (x > y) return any(gt, ge, ne, hi, hs, gtu, geu, neu, num);
  if (x == y) return any(eq, le, ge, ls, hs, equ, leu, geu, num);
  return any(equ, neu, ltu, leu, gtu, geu, nan);
}

constexpr int offset_bits = 20;

}  // namespace

// ---- Bits

Bits mov(const Form&, Bits a) { return a; }
Bits exch(const Form&, Bits, Bits b) { return b; }
Bits selp(const Form&, Bits a, Bits b, Bits c) { return c ? a : b; }
Bits and_(const Form& form, Bits a, Bits b) { return number(form.type, a & b); }
Bits or_(const Form& form, Bits a, Bits b) { return number(form.type, a | b); }
Bits xor_(const Form& form, Bits a, Bits b) { return number(form.type, a ^ b); }
Bits not_(const Form& form, Bits a) { return number(form.type, ~a); }
Bits cnot(const Form& form, Bits a) { return !number(form.type, a); }
Bits popc(const Form& form, Bits a) { return __builtin_popcountll(number(form.type, a)); }
Bits shl(const Form& form, Bits a, Bits b) { return uint(b) < 64 ? number(form.type, a << uint(b)) : 0; }
Bits shr(const Form& form, Bits a, Bits b) { return number(form.type, a) >> (uint(b) < 64 ? uint(b) : 64); }

Bits clz(const Form& form, Bits a) {
  const Bits value = number(form.type, a);
  return width(form.type) - (value ? 64 - __builtin_clzll(value) : 0);
}

Bits bfind(const Form& form, Bits a) {
  const Wide value = number(form.type, a);
  const Bits size = value < 0 ? ~value : value;
  if (!size) return 0xFFFFFFFF;
  return form.has(shiftamt) ? clz(form, size) : 63 - __builtin_clzll(size);
}

Bits brev(const Form& form, Bits a) {
  Bits result = 0;
  for (int bit = 0; bit < width(form.type); ++bit) result = result << 1 | (a >> bit & 1);
  return result;
}

Bits shf(const Form& form, Bits a, Bits b, Bits c) {
  const uint by = form.has(wrap) ? c % 32 : uint(c) < 32 ? c : 32;
  return uint((b << 32 | uint(a)) >> (form.has(l) ? 32 - by : by));
}

Bits bfe(const Form& form, Bits a, Bits b, Bits c) {
  const int length = c % 256 < 64 ? c % 256 : 64;
  const Bits field = shr(form, a, b % 256) & ones(length);
  return is_signed(form.type) && length && field >> (length - 1) ? field | ~ones(length) : field;
}

Bits bfi(const Form& form, Bits a, Bits b, Bits c, Bits d) {
  const Bits mask = shl(form, ones(d % 256), c % 256);
  return number(form.type, (b & ~mask) | (shl(form, a, c % 256) & mask));
}

Bits lop3(const Form&, Bits a, Bits b, Bits c, Bits table) {
  uint result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

Bits prmt(const Form&, Bits a, Bits b, Bits c) {
  uint result = 0;
  for (int place = 0; place < 4; ++place, c >>= 4) {
    const int8_t byte = (b << 32 | uint(a)) >> c % 8 * 8;
    result |= uint(uchar(c & 8 ? byte >> 7 : byte)) << 8 * place;
  }
  return result;
}

// ---- Arithmetic

Bits add(const Form& form, Bits a, Bits b) {
  if (!is_float(form.type)) return integer(form, number(form.type, a) + number(form.type, b));
  return each_float(form, [&](double x, double y) { return sum(form, x, y); }, a, b);
}

Bits sub(const Form& form, Bits a, Bits b) {
  if (!is_float(form.type)) return integer(form, number(form.type, a) - number(form.type, b));
  return each_float(form, [&](double x, double y) { return sum(form, x, -y); }, a, b);
}

Bits mul(const Form& form, Bits a, Bits b) {
  if (!is_float(form.type)) return mad(form, a, b, 0);
  return each_float(form, [](double x, double y) { return x * y; }, a, b);
}

Bits mad(const Form& form, Bits a, Bits b, Bits c) {
  return is_float(form.type) ? fma(form, a, b, c) : Bits(number(product_kind(form), product(form, a, b) + c));
}

Bits fma(const Form& form, Bits a, Bits b, Bits c) {
  const auto fused = [&](double x, double y, double z) {
    return form.type == f64 ? __builtin_fma(x, y, z) : sum(form, x * y, z);
  };
  return each_float(form, fused, a, b, c);
}

Bits div(const Form& form, Bits a, Bits b) {
  if (!is_float(form.type))
    return number(form.type, b) ? integer(form, number(form.type, a) / number(form.type, b)) : unset;
  const auto quotient = [&](double x, double y) {
    return form.has(approx) && __builtin_fabs(y) > 0x1p126 ? x * (0 / y) : x / y;
  };
  return each_float(form, quotient, a, b);
}

Bits rem(const Form& form, Bits a, Bits b) {
  return number(form.type, b) ? integer(form, number(form.type, a) % number(form.type, b)) : unset;
}

Bits dp4a(const Form& form, Bits a, Bits b, Bits c) {
  for (int bit = 0; bit < 32; bit += 8)
    c += number(is_signed(form.type) ? s8 : u8, a >> bit) * number(is_signed(form.source) ? s8 : u8, b >> bit);
  return uint(c);
}

Bits neg(const Form& form, Bits a) {
  return is_float(form.type) ? each_float(form, [](double x) { return -x; }, a) : sub(form, 0, a);
}

Bits abs(const Form& form, Bits a) {
  if (!is_float(form.type)) return number(form.type, a) < 0 ? neg(form, a) : a;
  return each_float(form, [](double x) { return __builtin_fabs(x); }, a);
}

Bits copysign(const Form& form, Bits a, Bits b) {
  const Bits rest = ones(form.type == f64 ? 63 : 31);
  return (a & (rest + 1)) | (b & rest);
}

Bits min(const Form& form, Bits a, Bits b) { return extreme(form, a, b, false); }
Bits max(const Form& form, Bits a, Bits b) { return extreme(form, a, b, true); }

#define FUNCTION(name, result)                                   \
  Bits name(const Form& form, Bits a) {                          \
    return each_float(form, [](double x) { return result; }, a); \
  }
FUNCTION(rcp, 1 / x)
FUNCTION(sqrt, __builtin_sqrt(x))
FUNCTION(rsqrt, 1 / __builtin_sqrt(x))
FUNCTION(ex2, __builtin_exp2(x))
FUNCTION(lg2, __builtin_log2(x))
FUNCTION(sin, __builtin_sin(x))
FUNCTION(cos, __builtin_cos(x))
FUNCTION(tanh, __builtin_tanh(x))

Bits setp(const Form& form, Bits a, Bits b) {
  if (is_float(form.type)) return compare(form, source(form, a), source(form, b));
  return compare(form, number(form.type, a), number(form.type, b));
}

// ---- Conversions

Bits cvt(const Form& form, Bits a) {
  if (!is_float(form.source)) {
    const Wide value = number(form.source, a);
    if (!is_float(form.type)) return integer(form, value);
    return rounded(form, sum({form.type}, double(value - value % 2048), double(value % 2048)));
  }
  const bool is_whole = form.has(rni) || form.has(rzi) || form.has(rmi) || form.has(rpi);
  if (is_float(form.type)) return each_float(form, [&](double x) { return is_whole ? to_integer(form, x) : x; }, a);
  const double x = to_integer(form, source(form, a));
  if (x != x)
    return form.source == f64 || width(form.type) == 64 ? number(form.type, 1ul << (width(form.type) - 1)) : 0;
  return clamped(form.type, Wide(__builtin_fmax(__builtin_fmin(x, 0x1p65), -0x1p65)));
}

Bits cvt(const Form& form, Bits a, Bits b) {
  return rounded(form, source(form, a)) << floats_of(form.type).bits | rounded(form, source(form, b));
}

// ---- Lanes and addresses

int source_lane(const Form& form, int lane, Bits b, Bits c) {
  const int by = b % 32, segment = c >> 8 & 31, limit = (lane & segment) | (c % 32 & ~segment);
  if (form.has(up)) return lane - by >= limit ? lane - by : -1;
  const int from = form.has(down) ? lane + by : form.has(bfly) ? lane ^ by : (lane & segment) | (by & ~segment);
  return from <= limit ? from : -1;
}

uint to_shared(const void* pointer) {
  const Window* window = window_of(pointer);
  if (!window || window->space != Space::shared) check(pointer, 0, "takes the shared address of", Space::shared);
  if (owner_of(pointer) != own_rank) unsupported("inline assembly on another block's shared memory");
  // An address just outside its buffer may yet be moved inside.
  return ((number_of(*window) + 1) << offset_bits) + shared_offset(pointer);
}

void* from_shared(uint address) {
  const int number = ((address + (1 << (offset_bits - 1))) >> offset_bits) - 1;
  const Window* window = 0 <= number && number < window_count() ? &window_number(number) : nullptr;
  if (!window || window->space != Space::shared || !window->start)
    stop("out_of_bounds", "", "it uses the shared address %#x, which comes from no buffer", address);
  return in_block(own_rank, window->start) - window->shared_offset + int(address - ((number + 1) << offset_bits));
}

void* from_global(Bits address) {
  check(as<void*>(address), 0, "uses as global", Space::global);
  return as<void*>(address);
}

}  // namespace emu::ptx
