// Tensor memory, which is 128 lanes of 512 columns, and the tcgen05 instructions on it.
#include <deque>
#include <map>

#include "checks.h"

namespace emu {
namespace {

constexpr int lanes = 128, all_columns = 512;

struct Mma {
  Type a, b, c;
  int m, n, k, column;
  bool negates, accumulates;
  SharedMatrix a_matrix, b_matrix;
  Moment asked;

  // With fewer rows than lanes, equal parts of N lie one below the other.
  int columns() const { return n * m / lanes; }
};

// The tensor core works in order. An entry is a product or, with a barrier, the arrival that a commit asks for.
struct Entry {
  Mma mma;
  const void* barrier;
};

struct Tmem {
  uint cells[lanes][all_columns];
  bool are_written[lanes][all_columns];
  std::map<int, int> allocations;  // From the first column to their number.
  std::deque<Entry> pipe;
  long finished;  // Entries that have left the pipe.
};

Tmem tmems[most_blocks];

Tmem& tmem() { return tmems[own_rank]; }

void require_freed() {
  for (int rank = 0; rank < cluster_size; ++rank) {
    for (const auto& [first, count] : tmems[rank].allocations)
      fail("%s ends without freeing its %d columns of TMEM", cluster_size > 1 ? block_name(rank).c_str() : "the block",
           count);
  }
}

const EachCluster tmem_of_each_cluster(
    [] {
      for (Tmem& each : tmems) each.pipe.clear();
    },
    require_freed);

void require_allocated(int column, int count, const char* what) {
  for (const auto& [first, size] : tmem().allocations) {
    if (first <= column && column + count <= first + size) return;
  }
  stop("out_of_bounds", "TMEM", "out of bounds: %s reaches columns %d to %d of TMEM, which are not allocated", what,
       column, column + count - 1);
}

void require_no_mma_in(int column, int count, const char* what) {
  for (const Entry& entry : tmem().pipe) {
    if (!entry.barrier && entry.mma.column < column + count && column < entry.mma.column + entry.mma.columns()) {
      stop("race", "TMEM", "%s reaches column %d of TMEM without a wait for the tcgen05.mma that writes it", what,
           std::max(column, entry.mma.column));
    }
  }
}

void note_columns(int lane, int first, int count, const Moment& moment, bool reads, bool writes) {
  for (int column = first; checking && column < first + count; ++column) {
    if (reads && !tmem().are_written[lane][column]) {
      report("uninitialised", "TMEM", {lane, column}, moment.own.actor, moment.line,
             [&] { return thread_name(moment.own.actor, moment.line) + " reads {}, which nothing has written"; });
    }
    tmem().are_written[lane][column] |= writes;
  }
}

void run(const Mma& mma) {
  const auto on_read = [&](const char* bytes) {
    note_late_read(bytes, 16, mma.asked, {tensor_core(own_rank), uint(tmem().finished)});
  };
  for (int lane = 0; lane < lanes; ++lane)
    note_columns(lane, mma.column, mma.columns(), mma.asked, mma.accumulates, true);
  static double a[lanes * 32], b[32 * 256], c[lanes * 256];
  read_matrix(mma.a_matrix, mma.a, 0, mma.m, mma.k, a, mma.k, 1, on_read);
  read_matrix(mma.b_matrix, mma.b, 0, mma.n, mma.k, b, 1, mma.n, on_read);
  for (int i = 0; mma.negates && i < mma.m * mma.k; ++i) a[i] = -a[i];
  const auto each_sum = [&](auto visit) {
    for (int lane = 0; lane < lanes; ++lane) {
      double* sums = c + lane % mma.m * mma.n + lane / mma.m * mma.columns();
      for (int j = 0; j < mma.columns(); ++j) visit(sums[j], tmem().cells[lane], mma.column + j);
    }
  };
  each_sum([&](double& sum, uint* lane, int column) { sum = mma.accumulates ? read(mma.c, lane, column) : 0; });
  accumulate(mma.m, mma.n, mma.k, a, b, c);
  each_sum([&](double& sum, uint* lane, int column) { write(mma.c, lane, column, sum); });
}

SharedMatrix tcgen05_matrix(uint64_t descriptor, bool transposed) {
  constexpr int spans[] = {16, 0, 128, 0, 64, 0, 32, 0};
  if ((descriptor >> 46 & 7) != 1) fail("a descriptor of tcgen05.mma needs 1 in bits 46 to 48");
  if (descriptor >> 61 == 1) unsupported("tcgen05's swizzle in 32-byte pieces");
  if (!spans[descriptor >> 61]) fail("a descriptor of tcgen05.mma has the invalid swizzle %lu", descriptor >> 61);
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
    case Type::e4m3:
    case Type::e5m2:
      if (code < 2) return code ? Type::e5m2 : Type::e4m3;
      break;
    default: break;
  }
  fail("the emulator has no operand type %u in this kind of tcgen05.mma", code);
}

void whole_warp(const char* name) {
  gather({name, [](void* const*) {}, ~0ul, true, nullptr}, tmem().cells);
}

}  // namespace

void allocate_tmem(uint* address, int columns) {
  check(address, 4, "writes", Space::shared);
  if (columns < 32 || columns > all_columns || columns & (columns - 1))
    fail("TMEM comes in 32, 64, ... 512 columns, not in %d", columns);
  whole_warp("tcgen05.alloc");
  if (thread() % 32 == 0) {
    int first = 0;
    for (const auto& [taken, count] : tmem().allocations) first = taken < first + columns ? taken + count : first;
    if (first + columns > all_columns)
      stop("deadlock", "TMEM", "deadlock: tcgen05.alloc waits for %d free columns of TMEM", columns);
    tmem().allocations[*address = first] = columns;
    note_late_write(address, 4, now());
    for (auto& lane : tmem().cells) memset(lane + first, poison, 4 * columns);
    for (auto& lane : tmem().are_written) memset(lane + first, 0, columns);
  }
  whole_warp("tcgen05.alloc");
}

// TileLang frees TMEM as its first warp ends, without waiting for the others. Its kernels run if that warp is last.
void free_tmem(uint address, int columns) {
  go_last();
  whole_warp("tcgen05.dealloc");
  if (thread() % 32) return;
  const auto found = tmem().allocations.find(address);
  if (found == tmem().allocations.end() || found->second != columns)
    fail("it frees %d columns of TMEM at %u, which is no allocation", columns, address);
  require_no_mma_in(address, columns, "tcgen05.dealloc");
  tmem().allocations.erase(found);
}

void move_tmem(uint address, uint* registers, int columns, bool stores) {
  const char* name = stores ? "tcgen05.st" : "tcgen05.ld";
  const int lane = address >> 16, column = address & 0xFFFF, own = thread() % lanes / 32 * 32;
  // Lane 0 stands for the warp's own first lane: the hardware takes it so, and TileLang and DeepGEMM rely on that.
  if (lane && lane != own)
    stop("out_of_bounds", "TMEM", "%s starts at lane %d of TMEM, and this warp reaches only lanes %d to %d", name, lane,
         own, own + 31);
  check(registers, 4 * columns, stores ? "reads" : "writes");
  pause();  // Whoever would overwrite the columns gets the chance.
  whole_warp(name);
  require_allocated(column, columns, name);
  require_no_mma_in(column, columns, name);
  note(registers, 4 * columns, stores ? Use::read : Use::write);
  note_columns(thread() % lanes, column, columns, now(), !stores, stores);
  uint* held = tmem().cells[thread() % lanes] + column;
  memcpy(stores ? held : registers, stores ? registers : held, 4 * columns);
}

void start_tcgen05(Type kind, uint instruction, uint64_t a, uint64_t b, uint address, bool accumulates,
                   bool stationary) {
  const auto field = [&](int bit, int width) { return instruction >> bit & ((1 << width) - 1); };
  const bool integers = kind == Type::s8 || kind == Type::u8;
  const int m = field(24, 5) * 16, n = field(17, 6) * 8;
  if (field(0, 4) || field(30, 2)) unsupported("a tcgen05.mma that is sparse, saturates or shifts");
  if (!field(4, 2)) unsupported("a tcgen05.mma with 16-bit sums");
  if (m != lanes && !(stationary && (m == 32 || m == 64))) unsupported("a tcgen05.mma whose M is not 128");
  if (field(4, 2) != (integers ? 2 : 1)) fail("tcgen05.mma has the wrong type of sums for its kind");
  const bool in_sixteens = (integers && n > 8) || (size_of(kind) == 1 && field(16, 1));
  if (!n || n > 256 || (in_sixteens && n % 16) || (stationary && (n < 64 || n & (n - 1))))
    fail("this tcgen05.mma cannot have an N of %d", n);
  if (kind == Type::tf32 && field(15, 2)) unsupported("a tcgen05.mma that transposes tf32");
  if (address >> 16) fail("this tcgen05.mma starts at lane 0 of TMEM, not at lane %u", address >> 16);
  require_allocated(address, n * m / lanes, "tcgen05.mma");
  tmem().pipe.push_back(
      {{operand_type(kind, field(7, 3)), operand_type(kind, field(10, 3)), integers ? Type::s32 : Type::f32, m, n,
        32 / size_of(kind), int(address), field(13, 1) != field(14, 1), accumulates, tcgen05_matrix(a, field(15, 1)),
        tcgen05_matrix(b, field(16, 1)), now()}});
}

void arrive_after_tcgen05(const void* barrier) {
  tmem().pipe.push_back({{}, barrier});
  signal_of(barrier).release();
  defer(barrier, [until = tmem().finished + long(tmem().pipe.size())] {
    while (tmem().finished < until) {
      const Entry entry = tmem().pipe.front();
      tmem().pipe.pop_front(), ++tmem().finished;
      if (entry.barrier) signal_of(entry.barrier).release({tensor_core(own_rank), uint(tmem().finished)});
      entry.barrier ? count_arrival(entry.barrier) : run(entry.mma);
    }
  });
}

}  // namespace emu
