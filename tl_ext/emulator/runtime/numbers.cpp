// The instructions' element types. Sums are formed in double, and rounded once for each instruction.
#include "runtime.h"

namespace emu {
namespace {

template <class Format, class Bits> double look_up(const void* elements, int index) {
  static float values[1 << 8 * sizeof(Bits)];
  const Bits bits = static_cast<const Bits*>(elements)[index];
  return values[bits] || !bits ? values[bits] : values[bits] = Format::decode(bits);
}

// Drops the lowest bits of the mantissa. A NaN stays one.
float cut(float value, int bits) {
  return value != value ? value : portable::bit_cast<float>(portable::bit_cast<uint>(value) >> bits << bits);
}

}  // namespace

int bits_in(Type type) {
  switch (type) {
    case Type::f64: return 64;
    case Type::tf32:
    case Type::f32:
    case Type::s32: return 32;
    case Type::f16:
    case Type::bf16: return 16;
    case Type::s4:
    case Type::u4:
    case Type::e2m1: return 4;
    default: return 8;
  }
}

[[gnu::flatten]] double read(Type type, const void* elements, int index) {
  switch (type) {
    case Type::f16: return look_up<portable::Half, ushort>(elements, index);
    case Type::bf16: return look_up<portable::Bfloat, ushort>(elements, index);
    case Type::e4m3: return look_up<portable::E4M3, uchar>(elements, index);
    case Type::e5m2: return look_up<portable::E5M2, uchar>(elements, index);
    case Type::e4m3fnuz: return look_up<portable::E4M3FNUZ, uchar>(elements, index);
    case Type::e5m2fnuz: return look_up<portable::E5M2FNUZ, uchar>(elements, index);
    case Type::tf32: return cut(static_cast<const float*>(elements)[index], 13);
    case Type::f32: return static_cast<const float*>(elements)[index];
    case Type::f64: return static_cast<const double*>(elements)[index];
    case Type::e2m1: return portable::E2M1::decode(nibble(elements, index));
    case Type::s4: return (nibble(elements, index) + 8) % 16 - 8;
    case Type::u4: return nibble(elements, index);
    case Type::s8: return static_cast<const int8_t*>(elements)[index];
    case Type::u8: return static_cast<const uint8_t*>(elements)[index];
    case Type::s32: return static_cast<const int32_t*>(elements)[index];
  }
  __builtin_unreachable();
}

void write(Type type, void* elements, int index, double value, bool short_sums) {
  if (short_sums) value = cut(value, 10);
  switch (type) {
    case Type::f16: static_cast<half_t*>(elements)[index] = value; break;
    case Type::bf16: static_cast<bfloat16_t*>(elements)[index] = value; break;
    case Type::f32: static_cast<float*>(elements)[index] = value; break;
    case Type::f64: static_cast<double*>(elements)[index] = value; break;
    case Type::s32: static_cast<uint32_t*>(elements)[index] = static_cast<int64_t>(value); break;
    default: unsupported("sums of this type");
  }
}

void accumulate(int m, int n, int k, const double* a, const double* b, double* c) {
  typedef double Two __attribute__((vector_size(16), aligned(8)));
  for (int i = 0; i < m; ++i) {
    for (int j = 0; j < n; j += 8) {  // These sums stay in registers.
      Two* sums = reinterpret_cast<Two*>(c + i * n + j);
      Two s0 = sums[0], s1 = sums[1], s2 = sums[2], s3 = sums[3];
      for (int p = 0; p < k; ++p) {
        const Two* row = reinterpret_cast<const Two*>(b + p * n + j);
        const double x = a[i * k + p];
        s0 += x * row[0], s1 += x * row[1], s2 += x * row[2], s3 += x * row[3];
      }
      sums[0] = s0, sums[1] = s1, sums[2] = s2, sums[3] = s3;
    }
  }
}

}  // namespace emu
