// wgmma. A product runs at the first wait for it, in all four warps: once one has waited, its tiles are free.
// Each warp gets its registers back at its own wait.
#include "checks.h"
#include "groups.h"

namespace emu {
namespace {

struct Started {
  Wgmma wgmma;
  Moment asked;
  Event done;
  const void* a_registers[32];
  void* sums[32];
  Extras extras[32];
};

struct Warp {
  Groups<Started> unwaited;
  std::list<const Started*> unrun;
  uint started;
};

PerThread<Warp, 32> warps;

void require_products_waited() {
  for (int warp = 0; warp < warps.size(); ++warp) {
    if (warps[warp].unwaited.empty()) continue;
    own_rank = rank_of(32 * warp);
    stop("race", "", "warp %d%s ends without waiting for its wgmma", in_its_block(32 * warp) / 32,
         of_block(own_rank).c_str());
  }
}

const EachCluster products_of_each_cluster([] { warps.reset(); }, require_products_waited);

Warp& own_warp() { return warps[thread() / 32]; }

SharedMatrix wgmma_matrix(uint64_t descriptor, bool transposed) {
  constexpr int spans[] = {16, 128, 64, 32};
  return {descriptor, spans[descriptor >> 62], transposed};
}

// Registers hold A and each 8 columns of the sums as they do for mma.sync.
void run_rows(const Started& started, int first_row) {
  const Wgmma& w = started.wgmma;
  const Product in_registers{"wgmma", Family::mma_sync, 16, 8, w.k, w.a, w.b, w.c};
  const int depth = w.sparse_summing ? w.k / 2 : w.k;  // Of A.
  const auto on_read = [&](const char* bytes) { note_late_read(bytes, 16, started.asked, started.done); };
  static double a[16 * 32], b[64 * 256], c[16 * 256];
  if (!w.a_registers)
    read_matrix(wgmma_matrix(w.a_descriptor, w.a_transposed), w.a, first_row, 16, depth, a, depth, 1, on_read);
  for (int i = 0; i < 16 * depth; ++i) {
    const Place at = place(in_registers, 'A', i / depth, i % depth);
    if (w.a_registers) a[i] = read(w.a, started.a_registers[at.lane], at.index);
    if (w.negates) a[i] = -a[i];
  }
  read_matrix(wgmma_matrix(w.b_descriptor, w.b_transposed), w.b, 0, w.n, w.k, b, 1, w.n, on_read);
  const auto each_sum = [&](auto visit) {
    for (int i = 0; i < 16 * 8; ++i) {
      const Place at = place(in_registers, 'C', i / 8, i % 8);
      for (int j = 0; j < w.n / 8; ++j) visit(c[i / 8 * w.n + j * 8 + i % 8], started.sums[at.lane], j * 4 + at.index);
    }
  };
  each_sum([&](double& sum, void* registers, int index) { sum = w.accumulates ? read(w.c, registers, index) : 0; });
  if (w.sparse_summing) w.sparse_summing({"wgmma", Family::mma_sync, 16, w.n, w.k, w.a}, started.extras, a, b, c);
  else accumulate(16, w.n, w.k, a, b, c);
  const bool short_sums = w.a == Type::e4m3 || w.a == Type::e5m2;
  each_sum([&](double& sum, void* registers, int index) { write(w.c, registers, index, sum, short_sums); });
}

void finish(const Started& started) {
  const Wgmma& w = started.wgmma;
  if (const auto& unrun = own_warp().unrun; !unrun.empty() && unrun.front() == &started) {
    for (int number = 0; number < 4; ++number) {
      Warp& warp = warps[thread() / 128 * 4 + number];
      run_rows(*warp.unrun.front(), 16 * number), warp.unrun.pop_front();
    }
  }
  for (const void* sums : started.sums) return_registers(sums, w.n / 2 * size_of(w.c), true);
  for (const void* operand : started.a_registers) return_registers(operand, 16, false);
  witness(started.done);
}

// Whether the others of its warpgroup have started all that it has.
bool is_in_step(int warp) {
  for (int other = warp / 4 * 4; other < warp / 4 * 4 + 4; ++other) {
    if (warps[other].started < warps[warp].started) return false;
  }
  return true;
}

void start(void* const* given) {
  const auto lanes = reinterpret_cast<const Wgmma* const*>(given);
  Started started{*lanes[0], now(), {wgmmas_of(thread()), ++own_warp().started}};
  for (int lane = 0; lane < 32; ++lane) {
    if (lanes[lane]->a_descriptor != lanes[0]->a_descriptor || lanes[lane]->b_descriptor != lanes[0]->b_descriptor) {
      fail("wgmma needs the same descriptors in every lane");
    }
    started.a_registers[lane] = lanes[lane]->a_registers, started.sums[lane] = lanes[lane]->sums;
    started.extras[lane] = lanes[lane]->extras;
  }
  own_warp().unrun.push_back(&own_warp().unwaited.add(started));
}

}  // namespace

void start_wgmma(const Wgmma& wgmma) {
  if (in_its_block(thread()) / 128 * 128 + 128 > block_threads) fail("wgmma needs a whole warpgroup");
  if ((wgmma.a_transposed || wgmma.b_transposed) && size_of(wgmma.a) != 2)
    fail("wgmma transposes only 16-bit operands");
  check(wgmma.sums, wgmma.n / 2 * size_of(wgmma.c), "sums in");
  lend_registers(wgmma.sums, wgmma.n / 2 * size_of(wgmma.c), wgmma.accumulates, true);
  if (wgmma.a_registers) check(wgmma.a_registers, 16, "multiplies"), lend_registers(wgmma.a_registers, 16, true, false);
  gather({"wgmma", start, ~0ul, true, nullptr}, const_cast<Wgmma*>(&wgmma));
}

void commit_wgmmas() {
  gather({"wgmma's commit", [](void* const*) { own_warp().unwaited.commit(); }, ~0ul, true, nullptr}, &warps);
}

void wait_wgmmas(int pending) {
  if (own_warp().unwaited.due(pending)) {
    const int own = thread() / 32;
    if (!is_in_step(own))
      wait_until([&] { return is_in_step(own); },
                 [] { return Awaited{"wgmma", "the rest of its warpgroup to start a wgmma"}; });
    pause();  // Whoever would overwrite the operands gets the chance.
  }
  const auto run = [](void* const* lanes) { own_warp().unwaited.finish(*static_cast<int*>(lanes[0]), finish); };
  gather({"wgmma's wait", run, ~0ul, true, nullptr}, &pending);
}

}  // namespace emu
