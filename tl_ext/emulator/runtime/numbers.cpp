// The instructions' element types. Sums are formed in double, and rounded once for each instruction.
#include "runtime.h"

namespace emu {
namespace {

template <class Format, class Bits> double look_up(const void* elements, int index) {
  static const std::vector<float> values = [] {
    std::vector<float> all(1 << 8 * sizeof(Bits));
    for (uint bits = 0; bits < all.size(); ++bits) all[bits] = Format::decode(bits);
    return all;
  }();
  return values[static_cast<const Bits*>(elements)[index]];
}

// Drops the lowest bits of the mantissa. A NaN stays one.
float cut(float value, int bits) {
  return value != value ? value : portable::bit_cast<float>(portable::bit_cast<uint>(value) >> bits << bits);
}

}  // namespace

int size_of(Type type) {
  switch (type) {
    case Type::f64: return 8;
    case Type::tf32:
    case Type::f32:
    case Type::s32: return 4;
    case Type::f16:
    case Type::bf16: return 2;
    default: return 1;
  }
}

double read(Type type, const void* elements, int index) {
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

void accumulate(int m, int n, int k, const double* __restrict a, const double* __restrict b, double* __restrict c) {
  for (int i = 0; i < m; ++i) {
    for (int p = 0; p < k; ++p) {
      for (int j = 0; j < n; ++j) c[i * n + j] += a[i * k + p] * b[p * n + j];
    }
  }
}

}  // namespace emu
