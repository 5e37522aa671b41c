// Blackwell's tensor core. It takes its products, copies and commits in order, each when a wait needs it.
#include <algorithm>
#include <list>

#include "tmem.h"

namespace emu {
namespace {

struct Entry {
  const char* name;
  bool is_paired;
  Columns written, read[3];
  std::function<void(Event)> run;
};

struct Pipe {
  std::list<Entry> entries;
  long finished;  // Entries that have left it.
};

Pipe pipes[most_blocks];

const EachCluster pipes_of_each_cluster([] {
  for (Pipe& each : pipes) each.entries.clear();
});

void each_block(bool is_paired, Callback<void()> action) {
  const int first = own_rank & ~int(is_paired);
  for (int rank = first; rank <= first + is_paired; ++rank) {
    const AsBlock as_block(rank);
    action();
  }
}

void start(const Entry& entry) {
  require_group(entry.is_paired);
  each_block(entry.is_paired, [&] {
    require_allocated(entry.written, entry.name);
    for (const Columns& columns : entry.read) {
      if (columns.count) require_allocated(columns, entry.name);
    }
  });
  pipes[own_rank].entries.push_back(entry);
}

SharedMatrix matrix_of(uint64_t descriptor, bool transposed) {
  constexpr int spans[] = {16, 0, 128, 0, 64, 0, 32, 0};
  if ((descriptor >> 46 & 7) != 1) fail("a descriptor of tcgen05 needs 1 in bits 46 to 48");
  if (descriptor >> 61 == 1) unsupported("tcgen05's swizzle in 32-byte pieces");
  if (!spans[descriptor >> 61]) fail("a descriptor of tcgen05 has the invalid swizzle %lu", descriptor >> 61);
  return {descriptor, spans[descriptor >> 61], transposed};
}

// What the instruction descriptor's code for an operand means in each kind.
Type operand_type(Type kind, uint code) {
  switch (kind) {
    case Type::f16:
    case Type::bf16:
      if (code < 2) return code ? Type::bf16 : Type::f16;
      break;
    case Type::tf32:
      if (code == 2) return Type::tf32;
      break;
    case Type::s8:
    case Type::u8:
      if (code < 2) return code ? Type::s8 : Type::u8;
      break;
    default:
      if (code < 2 || code == 5) return code == 5 ? Type::e2m1 : code ? Type::e5m2 : Type::e4m3;
  }
  fail("the emulator has no operand type %u in this kind of tcgen05.mma", code);
}

class Mma {
 public:
  explicit Mma(const Tcgen05Mma& given) : given_(given) {
    validate();
    b_matrix_ = matrix_of(given.b, field(16, 1));
    if (!given.a_in_tmem) a_matrix_ = matrix_of(given.a, field(15, 1));
  }

  Columns sums() const { return {int(given_.sums & 0xFFFF), n_ / parts()}; }
  Columns a_columns() const { return {int(given_.a & 0xFFFF), given_.a_in_tmem ? 8 : 0}; }
  Columns a_scales() const { return {int(given_.a_scales), given_.is_scaled ? 4 : 0}; }
  Columns b_scales() const { return {int(given_.b_scales), given_.is_scaled ? (n_ + 31) / 32 : 0}; }

  // Each block of a pair holds half of B, and both multiply by all of it.
  void run(Event done) const {
    static double a[tmem_lanes * 32], b[32 * 256], c[tmem_lanes * 256];
    const auto on_read = [&](const char* bytes) { note_late_read(bytes, 16, asked_, done); };
    const int share = given_.is_paired ? n_ / 2 : n_;
    each_block(given_.is_paired,
               [&] { read_matrix(b_matrix_, b_, 0, share, k_, b + own_rank % 2 * (n_ - share), 1, n_, on_read); });
    each_block(given_.is_paired, [&] {
      if (!given_.a_in_tmem) read_matrix(a_matrix_, a_, 0, rows_, k_, a, k_, 1, on_read);
      for (int row = 0; given_.a_in_tmem && row < rows_; ++row) {
        const uint* cells = tmem_cells(lane_of(row, 0), a_columns(), asked_, true, false);
        for (int k = 0; k < k_; ++k) a[row * k_ + k] = read(a_, cells, k);
      }
      memset(c, 0, rows_ * n_ * sizeof(double));
      accumulate(rows_, n_, k_, a, b, c);
      for (int row = 0; row < rows_; ++row) add_row(row, c + row * n_);
    });
  }

 private:
  uint field(int bit, int width) const { return given_.instruction >> bit & ((1 << width) - 1); }

  // A plain product of 64 rows takes half of each warp's lanes. Others with fewer rows than lanes have equal parts of
  // N one below the other.
  bool is_spread() const { return m_ == 64 && !given_.is_stationary; }
  int parts() const { return is_spread() ? 1 : tmem_lanes / rows_; }
  int lane_of(int row, int part) const {
    return is_spread() ? (given_.sums >> 16) + row / 16 * 32 + row % 16 : part * rows_ + row;
  }

  // Each warp's lanes hold the scales of all rows or columns, 32 to a column of TMEM. `byte` picks one of four.
  double scale(Columns columns, int lane, int index, int byte) const {
    const uint* cell = tmem_cells(lane / 32 * 32 + index % 32, {columns.first + index / 32, 1}, asked_, true, false);
    return portable::E8M0::decode(*cell >> 8 * byte & 255);
  }

  void add_row(int row, double* products) const {
    const int per_cell = 4 / size_of(c_), sign = field(13, 1) == field(14, 1) ? 1 : -1;
    for (int col = 0; given_.is_scaled && col < n_; ++col)
      products[col] *= scale(a_scales(), row, row, field(29, 2)) * scale(b_scales(), row, col, field(4, 2));
    for (int part = 0; part < parts(); ++part) {
      uint* cells = tmem_cells(lane_of(row, part), sums(), asked_, given_.accumulates, true);
      for (int at = 0; at < sums().count * per_cell; at += per_cell)
        write(c_, cells, at, (given_.accumulates ? read(c_, cells, at) : 0) + sign * *products++);
    }
  }

  void validate() const {
    if (field(0, 4) || field(given_.is_scaled ? 31 : 30, 2))
      unsupported("a tcgen05.mma that is sparse, saturates or shifts");
    const bool is_right_sum = given_.is_scaled ? field(23, 1)
                              : is_integer_
                                  ? field(4, 2) == 2
                                  : field(4, 2) == 1 || (!field(4, 2) && a_ != Type::bf16 && a_ != Type::tf32);
    if (!is_right_sum) fail("tcgen05.mma has the wrong type of sums or scales for its kind");
    if (rows_ != 128 && !(rows_ == 64 && (given_.is_paired || !given_.is_scaled)) &&
        !(rows_ == 32 && given_.is_stationary))
      fail("this tcgen05.mma cannot have an M of %d", m_);
    const bool is_coarse = (is_integer_ && (n_ > 8 || given_.is_paired)) || (bits_in(b_) == 8 && field(16, 1));
    if (!n_ || n_ > 256 || n_ % (8 << is_coarse << given_.is_paired) ||
        (given_.is_stationary && (n_ < 64 || n_ & (n_ - 1))))
      fail("this tcgen05.mma cannot have an N of %d", n_);
    if ((field(15, 1) && bits_in(a_) % 8) || (field(16, 1) && bits_in(b_) % 8) || (a_ == Type::tf32 && field(15, 2)))
      unsupported("a tcgen05.mma that transposes tf32 or fp4");
    if (given_.a_in_tmem && field(15, 1)) fail("tcgen05.mma cannot transpose an A in TMEM");
    if (given_.a_in_tmem && a_ == Type::e2m1) unsupported("a tcgen05.mma with fp4 in TMEM");
    if ((given_.a_in_tmem || given_.is_scaled) && parts() > 1)
      unsupported("a tcgen05.mma with 64 rows in each block of a pair, and A or scales in TMEM");
    const uint lane = given_.sums >> 16;
    if ((lane && !(lane == 16 && is_spread())) || (given_.a_in_tmem && given_.a >> 16 != lane))
      fail("this tcgen05.mma starts at lane 0 of TMEM, not at lane %u", lane ? lane : uint(given_.a >> 16));
  }

  Tcgen05Mma given_;
  Moment asked_ = now();
  Type a_ = operand_type(given_.kind, field(7, 3)), b_ = operand_type(given_.kind, field(10, 3));
  bool is_integer_ = a_ == Type::s8 || a_ == Type::u8;
  Type c_ = is_integer_ ? Type::s32 : given_.is_scaled || field(4, 2) ? Type::f32 : Type::f16;
  int m_ = field(24, 5) * 16, n_ = field(17, 6) * 8, k_ = 32 / std::max(size_of(a_), 1);
  int rows_ = given_.is_paired ? m_ / 2 : m_;  // In each block.
  SharedMatrix a_matrix_, b_matrix_;
};

}  // namespace

void require_idle(Columns columns, const char* what, bool writes) {
  for (const int rank : {own_rank, own_rank ^ 1}) {
    for (const Entry& entry : pipes[rank].entries) {
      const auto require_apart = [&](Columns used, const char* verb) {
        if (used.overlaps(columns) && (rank == own_rank || entry.is_paired))
          stop("race", "TMEM", "%s reaches column %d of TMEM without a wait for the %s that %s it", what,
               std::max(columns.first, used.first), entry.name, verb);
      };
      require_apart(entry.written, "writes");
      for (const Columns& read : entry.read) {
        if (writes) require_apart(read, "reads");
      }
    }
  }
}

void start_tcgen05(const Tcgen05Mma& given) {
  const Mma mma(given);
  start(
      {"tcgen05.mma", given.is_paired, mma.sums(), {mma.a_columns(), mma.a_scales(), mma.b_scales()}, [=](Event done) {
         mma.run(done);
       }});
}

void copy_to_tmem(uint64_t descriptor, uint address, bool is_paired) {
  const Columns columns{int(address), 4};
  const auto copy = [=, matrix = matrix_of(descriptor, false), asked = now()](Event done) {
    each_block(is_paired, [&] {
      double bytes[32 * 16];
      read_matrix(matrix, Type::u8, 0, 32, 16, bytes, 16, 1,
                  [&](const char* row) { note_late_read(row, 16, asked, done); });
      for (int lane = 0; lane < tmem_lanes; ++lane)
        std::copy_n(bytes + lane % 32 * 16, 16,
                    reinterpret_cast<uchar*>(tmem_cells(lane, columns, asked, false, true)));
    });
  };
  start({"tcgen05.cp", is_paired, columns, {}, copy});
}

void arrive_after_tcgen05(const void* barrier, int mask) {
  require_group(mask != no_multicast);
  for (const int receiver : receivers(barrier, mask)) {
    const void* target = in_block(receiver, barrier);
    visit(target, "has tcgen05 signal"), require_init_seen(target), signal_of(target).release();
    Pipe& pipe = pipes[own_rank];
    pipe.entries.push_back(
        {"", false, {}, {}, [=](Event done) { signal_of(target).release(done), count_arrival(target); }});
    defer(target, [&pipe, rank = own_rank, until = pipe.finished + long(pipe.entries.size())] {
      const AsBlock as_issuer(rank);
      while (pipe.finished < until) {
        const auto run = std::move(pipe.entries.front().run);
        pipe.entries.pop_front();
        run({tensor_core(rank), uint(++pipe.finished)});
      }
    });
  }
}

}  // namespace emu
