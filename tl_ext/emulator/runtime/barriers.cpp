// A block's numbered barriers, and the exchanges among a warp's lanes.
#include <utility>

#include "checks.h"

namespace emu {
namespace {

struct Barrier {
  int arrived, count;
  long generation;
  Signal signal;
  uint last_arrivals[most_block_threads];  // Each thread's generation, plus 1.
};

struct Barriers {
  Barrier numbered[16];
  int departed;

  int expected(const Barrier& barrier) const { return barrier.count ? barrier.count : block_threads - departed; }

  void open_if_complete(Barrier& barrier) const {
    if (barrier.arrived && barrier.arrived == expected(barrier))
      barrier.arrived = 0, ++barrier.generation, barrier.signal.open();
  }
};

Barriers barriers[most_blocks];

const EachCluster barriers_of_each_cluster([] {
  for (int rank = 0; rank < cluster_size; ++rank) barriers[rank] = {};
});

struct Exchange {
  void* value;
  int bytes, source;
  bool has_source;
};

void exchange(void* const* lanes) {
  char given[64][16];
  for (int lane = 0; lane < warpSize; ++lane) {
    memset(given[lane], poison, sizeof(given[lane]));  // What an absent lane gives.
    if (const auto* own = static_cast<Exchange*>(lanes[lane])) memcpy(given[lane], own->value, own->bytes);
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    if (auto* own = static_cast<Exchange*>(lanes[lane]))
      memcpy(own->value, given[own->source], own->bytes), own->has_source = lanes[own->source];
  }
}

void count_votes(void* const* lanes) {
  uint64_t votes = 0;
  for (int lane = 0; lane < warpSize; ++lane) votes |= (lanes[lane] ? *static_cast<uint64_t*>(lanes[lane]) : 0) << lane;
  for (int lane = 0; lane < warpSize; ++lane) {
    if (lanes[lane]) *static_cast<uint64_t*>(lanes[lane]) = votes;
  }
}

}  // namespace

void barrier(int number, int count, bool wait) {
  if (number < 0 || number >= 16) fail("a block has barriers 0 to 15, not barrier %d", number);
  if (count % warpSize) fail("barrier %d must count whole warps, not %d threads", number, count);
  Barriers& all = barriers[own_rank];
  Barrier& own = all.numbered[number];
  const int before = own.arrived ? all.expected(own) : 0;
  own.count = count;
  if (before && before != all.expected(own))
    stop("deadlock", text("barrier %d", number), "barrier %d counts both %d and %d threads", number, before,
         all.expected(own));
  const long generation = own.generation;
  if (std::exchange(own.last_arrivals[in_its_block(thread())], generation + 1) > generation)
    stop("deadlock", text("barrier %d", number), "it arrives at barrier %d again before that has completed", number);
  ++own.arrived, own.signal.release();
  all.open_if_complete(own);
  if (!wait) return;
  const auto what = [&]() -> Awaited {
    const char* alias = number ? "" : " (__syncthreads)";
    return {text("barrier %d", number),
            text("barrier %d%s, which %d of %d threads have reached", number, alias, own.arrived, all.expected(own))};
  };
  wait_until([&] { return own.generation != generation; }, what);
  own.signal.acquire();
}

void leave() {
  Barriers& all = barriers[own_rank];
  ++all.departed;
  all.numbered[0].signal.release();
  for (Barrier& barrier : all.numbered) all.open_if_complete(barrier);
}

void sync_warp(uint64_t mask) {
  gather({"a warp's barrier", [](void* const*) {}, mask, false, __builtin_return_address(0)}, &mask);
}

void shuffle(uint64_t mask, void* value, int bytes, int source) {
  if (bytes > 16) unsupported("a shuffle of over 16 bytes");
  Exchange operands{value, bytes, source & (warpSize - 1)};
  gather({"a shuffle", exchange, mask, false, __builtin_return_address(0)}, &operands);
  if (!checking) return;
  const auto is_named = [&](int lane) { return mask == converged || mask >> lane & 1; };
  const auto complain = [&](const char* kind, int lane, const char* words) {
    report(kind, "", {}, thread(), now().line,
           [&] { return thread_name(thread(), now().line) + text(words, lane) + ", so the value is undefined"; });
  };
  if (!is_named(thread() % warpSize))
    complain("absent_lane", thread() % warpSize, " shuffles with a mask that leaves out its own lane %d");
  else if (!is_named(operands.source))  // The kernel may know that, and ignore what it gets.
    complain("unnamed_lane", operands.source, " shuffles a value from lane %d, which its mask leaves out");
  else if (!operands.has_source)
    complain("absent_lane", operands.source, " shuffles a value from lane %d, which is not running");
}

uint64_t ballot(uint64_t mask, bool vote) {
  uint64_t votes = vote;
  gather({"a vote", count_votes, mask, false, __builtin_return_address(0)}, &votes);
  return votes;
}

}  // namespace emu
