// The matrix instructions of a warp. Their lane maps are formulas from the PTX manual and AMD's ISA manuals,
// and owe nothing to the emitters' rows, so that a wrong row cannot agree with itself.
#include <algorithm>

#include "checks.h"

namespace emu {
namespace {

// `i` is A's row or B's column.
Place input_place(const Product& p, int extent, int i, int k) {
  switch (p.family) {
    case Family::mma_sync: {
      const int per_register = std::max(4 / size_of(p.a), 1), run = k / per_register;
      return {i % 8 * 4 + run % 4, (run / 4 * (extent / 8) + i / 8) * per_register + k % per_register};
    }
    case Family::mfma: {
      const int per_lane = p.k / (64 / extent);
      return {i + extent * (k / per_lane), k % per_lane};
    }
    case Family::wmma_rdna3: return {i, k};  // And again in lane i + 16.
    case Family::wmma_rdna4:
      return size_of(p.a) == 2 ? Place{i + 16 * (k / 4 % 2), k / 8 * 4 + k % 4} : Place{i + 16 * (k / 8), k % 8};
  }
  __builtin_unreachable();
}

Place sum_place(const Product& p, int i, int j) {
  switch (p.family) {
    case Family::mma_sync: return {i % 8 * 4 + j / 2, i / 8 * 2 + j % 2};
    case Family::mfma: {
      const int groups = 64 / p.n;
      return {j + p.n * (i / 4 % groups), i / 4 / groups * 4 + i % 4};
    }
    case Family::wmma_rdna3: return {j + 16 * (i % 2), size_of(p.c) == 2 ? i / 2 * 2 + p.high_halves : i / 2};
    case Family::wmma_rdna4: return {j + 16 * (i / 8), i % 8};
  }
  __builtin_unreachable();
}

struct Operands {
  const Product* product;
  const void *a, *b;
  void* c;
};

[[gnu::flatten]] void run_product(void* const* given) {
  const auto lanes = reinterpret_cast<const Operands* const*>(given);
  const Product& p = *lanes[0]->product;
  for (int lane = 0; p.family == Family::wmma_rdna3 && lane < 16; ++lane) {
    const int bytes = p.k * size_of(p.a);
    if (memcmp(lanes[lane]->a, lanes[lane + 16]->a, bytes) || memcmp(lanes[lane]->b, lanes[lane + 16]->b, bytes)) {
      fail("%s needs the same inputs in lanes %d and %d", p.name, lane, lane + 16);
    }
  }
  static double a[32 * 64], b[64 * 32], c[32 * 32];
  const auto each = [&](char operand, int rows, int cols, auto visit) {
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        const Place at = place(p, operand, row, col);
        visit(row * cols + col, *lanes[at.lane], at.index);
      }
    }
  };
  each('A', p.m, p.k, [&](int at, const Operands& lane, int index) { a[at] = read(p.a, lane.a, index); });
  each('B', p.k, p.n, [&](int at, const Operands& lane, int index) { b[at] = read(p.b, lane.b, index); });
  each('C', p.m, p.n, [&](int at, const Operands& lane, int index) { c[at] = read(p.c, lane.c, index); });
  accumulate(p.m, p.n, p.k, a, b, c);
  each('C', p.m, p.n, [&](int at, const Operands& lane, int index) { write(p.c, lane.c, index, c[at], p.short_sums); });
}

struct MatrixMove {
  ushort *row, *halves;
  int count;
  bool transposed, stores;
};

// Lanes 8m to 8m + 7 give the rows of matrix m. A lane's register m holds elements 2t and 2t + 1 of row g, where the
// lane is 4g + t; transposed, those of column g.
void run_move(void* const* given) {
  const auto lanes = reinterpret_cast<const MatrixMove* const*>(given);
  const MatrixMove& move = *lanes[0];
  for (int lane = 0; lane < 32; ++lane) {
    for (int half = 0; half < 2 * move.count; ++half) {
      int row = lane / 4, col = lane % 4 * 2 + half % 2;
      if (move.transposed) std::swap(row, col);
      ushort &in_memory = lanes[half / 2 * 8 + row]->row[col], &in_register = lanes[lane]->halves[half];
      (move.stores ? in_memory : in_register) = move.stores ? in_register : in_memory;
    }
  }
}

}  // namespace

Place place(const Product& p, char operand, int row, int col) {
  if (operand == 'C') return sum_place(p, row, col);
  return operand == 'A' ? input_place(p, p.m, row, col) : input_place(p, p.n, col, row);
}

void multiply(const Product& p, const void* a, const void* b, void* c) {
  if (p.family == Family::mma_sync) {  // AMD's come by value.
    const auto use = [](const void* registers, int bytes, const char* verb) {
      check(registers, bytes, verb), note(registers, bytes, Use::read);
    };
    use(a, p.m * p.k / 32 * size_of(p.a), "multiplies");
    use(b, p.n * p.k / 32 * size_of(p.b), "multiplies");
    use(c, p.m * p.n / 32 * size_of(p.c), "sums in");
  }
  Operands operands{&p, a, b, c};
  gather({p.name, run_product, ~0ul, true, nullptr}, &operands);
}

void move_matrices(const void* row, uint* words, int count, bool transposed, bool stores) {
  if (const Use use = stores ? Use::write : Use::read; thread() % 32 < 8 * count) {
    check(row, 16, stores ? "writes" : "reads", Space::shared);
    stores ? note_late_write(row, 16, now()) : note(row, 16, use);  // Its bits come after the statement's first pause.
    note_banks(row, 16, use, true);
  }
  check(words, 4 * count, stores ? "reads" : "writes");
  note(words, 4 * count, stores ? Use::read : Use::write);
  MatrixMove move{(ushort*)row, (ushort*)words, count, transposed, stores};
  gather({stores ? "stmatrix" : "ldmatrix", run_move, ~0ul, true, nullptr}, &move);
}

}  // namespace emu
