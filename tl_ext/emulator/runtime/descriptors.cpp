// Operands in shared memory, in the canonical layouts of the PTX manual. CUTLASS's mma_traits state the same.
#include "runtime.h"

namespace emu {

uint swizzled(uint address, int span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

void read_matrix(const SharedMatrix& matrix, Type type, int first, int rows, int depth, double* to, int row_step,
                 int k_step, Callback<void(const char*)> on_read) {
  const uint64_t descriptor = matrix.descriptor;
  const auto field = [&](int bit) -> uint { return (descriptor >> bit & 0x3FFF) * 16; };
  if (descriptor >> 49 & 15) unsupported("a matrix descriptor with a base offset or an absolute leading address");
  const uint start = field(0), leading = field(16), stride = field(32);
  // Sixteen elements of fp4 take 16 bytes too, of which the last 8 are padding.
  const int size = std::max(size_of(type), 1), span = matrix.span, run = 16 / size;

  // In both layouts, eight rows of `span` bytes lie together. They are rows of M or N, or if transposed, of K.
  const auto address = [&](int row, int k) -> uint {
    if (!matrix.transposed) {
      const uint along = k * size;
      return row / 8 * stride + row % 8 * span + (span == 16 ? along / 16 * leading : along);
    }
    const uint along = row * size;
    if (span == 16) return along / 16 * stride + k / 8 * leading + k % 8 * 16;
    return along / span * leading + k / 8 * stride + k % 8 * span + along % span;
  };
  // Each turn reads 16 bytes.
  const int down = matrix.transposed ? run : 1, along = matrix.transposed ? 1 : run;
  for (int row = 0; row < rows; row += down) {
    for (int k = 0; k < depth; k += along) {
      const char* elements = shared_at(swizzled(start + address(first + row, k), span), 16);
      on_read(elements);
      for (int i = 0; i < run; ++i) {
        to[row * row_step + k * k_step + i * (matrix.transposed ? row_step : k_step)] = read(type, elements, i);
      }
    }
  }
}

}  // namespace emu
