// The cluster's barrier, and one block's use of another's shared memory, which must lie within that block's life.
#include <array>
#include <list>
#include <map>

#include "checks.h"

namespace emu {
namespace {

struct ClusterBarrier {
  long phase = 1;
  int arrived, ended;  // A thread that ends counts as `ended` from the first phase that it has not arrived in.
  int ending;          // Those that have arrived in this phase, and then ended.
  Signal signal;
};

struct Arrival {
  long phase;  // The last that the thread arrived in.
  bool is_awaited = true;
};

struct Visit {
  const void* address;
  const char* verb;
  int thread, line;
};

ClusterBarrier cluster_barrier;
PerThread<Arrival> arrivals;
std::list<Visit> in_flight;
// For each block, buffer and actor: the last visit, and the epoch that it ends in.
std::map<std::array<int, 3>, std::pair<Visit, uint>> last_visits;

// `when` ends the sentence.
void complain(const Visit& visit, const char* when) {
  const std::string block = block_name(owner_of(visit.address));
  if (!checking) {
    fail_in(visit.thread,
            text("it %s %s of %s, %s", visit.verb, element_name(visit.address).c_str(), block.c_str(), when));
  }
  report("lifetime", window_of(visit.address)->name, {element_of(visit.address)}, visit.thread, visit.line, [&] {
    return thread_name(visit.thread, visit.line) + text(" %s {} of %s, %s", visit.verb, block.c_str(), when);
  });
}

Visit begin_visit(const void* address, const char* verb) {
  const Visit visit{address, verb, thread(), now().line};
  const int owner = owner_of(address);
  if (checking ? !now().follows({starter(owner), 1}) : !has_started(owner))
    complain(visit, "and that block may not have started; a cluster barrier must come first");
  return visit;
}

constexpr auto too_late = "and that block may exit first; it must wait for this, at an mbarrier or a cluster barrier";

void end_visit(const Visit& visit, Event done) {
  const int owner = owner_of(visit.address);
  if (checking) last_visits[{owner, number_of(*window_of(visit.address)), done.actor}] = {visit, done.epoch};
  else if (has_exited(owner)) complain(visit, too_late);
}

bool exits_after(int rank, Event event) {
  for (int own = 0; own < block_threads; ++own) {
    if (moment_of(rank * block_stride + own).follows(event)) return true;
  }
  return false;
}

void require_visits_over() {
  for (const Visit& visit : in_flight) complain(visit, too_late);
  for (const auto& [key, last] : last_visits) {
    const auto [owner, window, actor] = key;
    if (!exits_after(owner, {actor, last.second})) complain(last.first, too_late);
  }
}

const EachCluster visits_of_each_cluster(
    [] { cluster_barrier = {}, arrivals.reset(), in_flight.clear(), last_visits.clear(); }, require_visits_over);

void open_if_all_came() {
  ClusterBarrier& own = cluster_barrier;
  if (!own.arrived || own.arrived + own.ended < cluster_size * block_threads) return;
  for (int number = 0; checking && number < arrivals.size(); ++number) {
    if (in_its_block(number) < block_threads && arrivals[number].phase != own.phase) own.signal.release(number);
  }
  own.signal.open();
  ++own.phase, own.arrived = 0, own.ended += own.ending, own.ending = 0;
}

}  // namespace

int block_rank() { return own_rank; }

void* remote(const void* shared, int rank) {
  check(shared, 0, "maps", Space::shared);
  if (rank < 0 || rank >= cluster_size)
    stop("out_of_bounds", window_of(shared)->name, "it asks for %s of rank %d, in a cluster of %d",
         element_name(shared).c_str(), rank, cluster_size);
  return in_block(rank, shared);
}

void arrive_at_cluster(bool is_relaxed) {
  ClusterBarrier& own = cluster_barrier;
  if (!arrivals[thread()].is_awaited)
    stop("deadlock", "cluster barrier", "it arrives at the cluster barrier twice, with no wait between");
  arrivals[thread()] = {own.phase, false};
  if (is_relaxed) own.signal.release({starter(own_rank), 1}), release_inits(own.signal);
  else own.signal.release();
  ++own.arrived;
  open_if_all_came();
}

void wait_for_cluster() {
  const ClusterBarrier& own = cluster_barrier;
  Arrival& arrival = arrivals[thread()];
  if (arrival.is_awaited) stop("deadlock", "cluster barrier", "it waits at the cluster barrier without arriving there");
  const auto what = [&]() -> Awaited {
    return {"cluster barrier", text("the cluster barrier, which %d of %d threads have reached", own.arrived,
                                    cluster_size * block_threads - own.ended)};
  };
  wait_until([&] { return own.phase != arrival.phase; }, what);
  own.signal.acquire(), arrival.is_awaited = true;
}

void sync_grid() {
  if (cluster_size != gridDim.x * gridDim.y * gridDim.z)
    fail("it waits for the grid, and the launch is not cooperative");
  arrive_at_cluster(false), wait_for_cluster();
}

void leave_cluster() {
  ++(arrivals[thread()].phase == cluster_barrier.phase ? cluster_barrier.ending : cluster_barrier.ended);
  open_if_all_came();
}

void visit(const void* address, const char* verb) {
  const Window* window = window_of(address);
  if (window && window->space == Space::shared && owner_of(address) != own_rank)
    end_visit(begin_visit(address, verb), now().own);
}

void arrive_remotely(const void* barrier, int rank, int bytes) {
  barrier = remote(barrier, rank);
  visit(barrier, "arrives at");
  expect_bytes(barrier, bytes), arrive(barrier);
}

std::vector<int> receivers(const void* shared, int mask) {
  if (mask == no_multicast) return {own_rank};
  if (!mask || mask >> cluster_size)
    stop("out_of_bounds", window_of(shared)->name, "it multicasts to %s with the mask %#x, in a cluster of %d",
         element_name(shared).c_str(), mask, cluster_size);
  std::vector<int> ranks;
  for (; mask; mask &= mask - 1) ranks.push_back(__builtin_ctz(mask));
  return ranks;
}

void send(const AsyncWrite& write, const void* barrier, const char* verb, std::function<void(Event)> land,
          const void* source) {
  const auto entry = in_flight.insert(in_flight.end(), begin_visit(write.target, verb));
  barrier = remote(barrier, owner_of(write.target));
  write_async(write, barrier, [=, land = std::move(land)](Event done) {
    if (source) end_visit({source, "copies from", entry->thread, entry->line}, done);
    end_visit(*entry, done), in_flight.erase(entry);
    land(done);
  });
}

void store_remotely(void* shared, int rank, const void* barrier, const void* words) {
  std::array<char, 16> value;
  check(shared, value.size(), "stores", Space::shared);
  check(words, value.size(), "reads"), note(words, value.size(), Use::read);
  if (cluster_size == 1)
    stop("out_of_bounds", window_of(shared)->name, "it stores to %s by st.async, which is illegal in a cluster of 1",
         element_name(shared).c_str());
  memcpy(value.data(), words, value.size());
  void* target = remote(shared, rank);
  send({target, value.size(), Proxy::generic}, barrier, "stores to",
       [=](Event) { memcpy(target, value.data(), value.size()); });
}

}  // namespace emu
