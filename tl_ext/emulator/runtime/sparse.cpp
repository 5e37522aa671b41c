// Products whose A is sparse, or whose factors have scales. Each lane brings a word or two for that.
#include "runtime.h"

namespace emu {

// A row is made of chunks of four places. Each chunk has four bits, which say where its two stored parts belong.
void sum_sparse(const Product& p, const Extras* lanes, const double* a, const double* b, double* c) {
  const int bits = bits_in(p.a), chunk = bits == 32 ? 2 : bits == 4 ? 8 : 4, stored = chunk / 2, chunks = p.k / chunk;
  const int selector = lanes[0].selectors[0], holders = chunks / 4;
  if (selector < 0 || (selector + 1) * holders > 4)
    fail("this sparse %s cannot have the selector %d", p.name, selector);
  for (int row = 0; row < p.m; ++row) {
    for (int i = 0; i < chunks; ++i) {
      const int holder = bits < 16 ? i / 8 * 2 + row / 8 : i / 4,
                first_bit = bits < 16 ? i % 8 * 4 : row / 8 * 16 + i % 4 * 4;
      const int code = lanes[row % 8 * 4 + selector * holders + holder].words[0] >> first_bit & 15;
      const bool is_valid = bits == 32 ? code == 0b0100 || code == 0b1110 : code % 4 != code / 4;
      for (int part = 0; part < stored; ++part) {
        const int place = part < (stored + 1) / 2 ? code % 4 : code / 4;
        const int k = i * chunk + place * chunk / 4 + (bits == 4 ? part % 2 : 0);
        const double x = is_valid ? a[row * p.k / 2 + i * stored + part] : __builtin_nan("");
        for (int col = 0; col < p.n; ++col) c[row * p.n + col] += x * b[k * p.n + col];
      }
    }
  }
}

// A word has the four scales of a row or a column, each for a quarter of K. They are e4m3 without a sign.
void sum_scaled(const Product& p, const Extras* lanes, const double* a, const double* b, double* c) {
  const auto [a_lanes, b_lane] = lanes[0].selectors;
  if (a_lanes >> 1 || b_lane >> 2) fail("%s cannot take its scales from the lanes %d and %d", p.name, a_lanes, b_lane);
  for (int row = 0; row < p.m; ++row) {
    for (int col = 0; col < p.n; ++col) {
      const uint of_a = lanes[row % 8 * 4 + 2 * a_lanes + row / 8].words[0] & 0x7F7F7F7F;
      const uint of_b = lanes[col * 4 + b_lane].words[1] & 0x7F7F7F7F;
      for (int quarter = 0; quarter < 4; ++quarter) {
        double sum = 0;
        for (int k = quarter * p.k / 4; k < (quarter + 1) * p.k / 4; ++k) sum += a[row * p.k + k] * b[k * p.n + col];
        c[row * p.n + col] += sum * read(Type::e4m3, &of_a, quarter) * read(Type::e4m3, &of_b, quarter);
      }
    }
  }
}

}  // namespace emu
