// mbarriers. A phase completes when it has all its arrivals and all the bytes that it expects.
#include <list>
#include <map>

#include "checks.h"

namespace emu {
namespace {

struct Mbarrier {
  int count, pending;
  long bytes, phase;
  Signal signal;
  int actor;  // Its init and the end of each phase are events of the barrier's own.
  int owner;
  bool is_fenced;
  std::list<std::function<void()>> deferred;

  Event init() const { return {actor, 1}; }
  Event end_of_phase() const { return {actor, uint(phase + 2)}; }

  void complete_if_done() {
    if (pending || bytes) return;
    signal.release(end_of_phase()), signal.open();
    pending = count, ++phase;
  }

  void run_one_deferred() {
    const auto operation = std::move(deferred.front());
    deferred.pop_front();
    const AsBlock as_owner(owner);
    operation();
  }
};

std::map<uint, Mbarrier> mbarriers;
int inits;

const EachCluster mbarriers_of_each_cluster([] { mbarriers.clear(), inits = 0; });

uint key_of(const void* barrier) { return owner_of(barrier) * shared_capacity + shared_address(barrier); }

std::string name_of(const void* barrier) {
  return element_name(barrier) + (owner_of(barrier) == rank_of(thread()) ? "" : of_block(owner_of(barrier)));
}

Mbarrier& find(const void* barrier) {
  check(barrier, 8, "uses an mbarrier of", Space::shared);
  const auto found = mbarriers.find(key_of(barrier));
  if (found == mbarriers.end())
    stop("uninitialised", window_of(barrier)->name, "it uses the mbarrier %s before its init",
         name_of(barrier).c_str());
  return found->second;
}

// For an operation that belongs to the next phase, if this one has all its arrivals. No one need have waited for it.
Mbarrier& find_open(const void* barrier) {
  Mbarrier& own = find(barrier);
  while (!own.pending && !own.deferred.empty()) own.run_one_deferred();
  return own;
}

void require_init_fenced(const void* barrier) {
  const Mbarrier& own = find(barrier);
  if (!checking || own.is_fenced || !now().follows(own.init()) || is_fenced(own.init(), now())) return;
  report("missing_fence", window_of(barrier)->name, {element_of(barrier)}, thread(), now().line, [&] {
    return thread_name(thread(), now().line) + " gives TMA the mbarrier {}, with no fence after its init";
  });
}

}  // namespace

void init_mbarrier(const void* barrier, int count) {
  check(barrier, 8, "inits an mbarrier of", Space::shared);
  if (count < 1 || count >= 1 << 20)
    fail("the mbarrier %s cannot count %d arrivals", element_name(barrier).c_str(), count);
  Mbarrier& own = mbarriers[key_of(barrier)];
  own = {.count = count, .pending = count, .actor = first_mbarrier() + inits++, .owner = own_rank};
  witness(own.init());
}

void fence_inits() {
  if (!checking) return;
  for (auto& [key, each] : mbarriers) each.is_fenced |= now().follows(each.init());
}

void release_inits(Signal& signal) {
  if (!checking) return;
  for (const auto& [key, each] : mbarriers) {
    if (each.is_fenced && now().follows(each.init())) signal.release(each.init());
  }
}

void require_init_seen(const void* barrier) {
  const Mbarrier& own = find(barrier);
  if (!checking || now().follows(own.init())) return;
  report("uninitialised", window_of(barrier)->name, {element_of(barrier)}, thread(), now().line, [&] {
    const std::string use = thread_name(thread(), now().line) + " uses the mbarrier {}";
    if (own.owner == own_rank) return use + ", with no barrier after its init";
    return use + of_block(own.owner) + ", with no cluster barrier after its init, or only a relaxed one and no fence";
  });
}

void expect_bytes(const void* barrier, int bytes) { find_open(barrier).bytes += bytes; }

void arrive(const void* barrier) {
  require_init_seen(barrier);
  find_open(barrier).signal.release(), count_arrival(barrier);
}

void arrive_after_copies(const void* barrier) {
  signal_of(barrier).release();
  defer(barrier, [=, land = take_copies()] { land(phase_of(barrier)), count_arrival(barrier); });
}

void count_arrival(const void* barrier) {
  Mbarrier& own = find_open(barrier);
  if (!own.pending)
    stop("deadlock", window_of(barrier)->name, "the mbarrier %s gets more than its %d arrivals in one phase",
         name_of(barrier).c_str(), own.count);
  --own.pending;
  own.complete_if_done();
}

Event phase_of(const void* barrier) { return find(barrier).end_of_phase(); }

Signal& signal_of(const void* barrier) { return find(barrier).signal; }

void defer(const void* barrier, std::function<void()> operation) {
  find(barrier).deferred.push_back(std::move(operation));
}

void write_async(const AsyncWrite& write, const void* barrier, std::function<void(Event)> land) {
  require_init_seen(barrier), note_start(write.target, write.bytes, write.proxy);
  if (write.proxy == Proxy::async) require_init_fenced(barrier);
  memset(write.target, poison, write.bytes);
  defer(barrier, [=, land = std::move(land)] {
    const Event done = phase_of(barrier);
    const AsBlock as_receiver(owner_of(write.target));
    note_landing(write.target, write.bytes, done), land(done);
    Mbarrier& own = find(barrier);
    own.bytes -= write.bytes - write.padding;  // Below 0 if they come before the barrier expects them.
    own.complete_if_done();
  });
}

void wait_mbarrier(const void* barrier, int parity) {
  require_init_seen(barrier);
  Mbarrier& own = find(barrier);
  const auto has_passed = [&] { return (own.phase ^ parity) & 1; };
  const auto what = [&]() -> Awaited {
    return {window_of(barrier)->name,
            text("the mbarrier %s to end phase %ld, which lacks %d of %d arrivals and %ld bytes",
                 element_name(barrier).c_str(), own.phase, own.pending, own.count, own.bytes)};
  };
  while (!has_passed()) {
    if (!own.deferred.empty()) own.run_one_deferred();
    else wait_until([&] { return has_passed() || !own.deferred.empty(); }, what);
  }
  own.signal.acquire();
}

}  // namespace emu
