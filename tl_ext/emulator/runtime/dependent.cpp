// Programmatic dependent launch. Kernels run one at a time here, so this keeps track of those that might still run.
#include "checks.h"

namespace emu {
namespace {

struct Dependence {
  bool has_waited, has_triggered, triggered_early;
};

Dependence dependences[most_blocks];
PerThread<bool> have_acquired;
bool starts_early, any_has_waited, holds_next;
uint first_running;  // The earliest cluster that may not have ended.

const EachCluster dependence_of_each_cluster(
    [] {
      for (Dependence& block : dependences) block = {};
      have_acquired.reset();
    },
    [] {
      for (const Dependence& block : dependences) holds_next |= block.has_waited && !block.triggered_early;
    });

}  // namespace

void begin_launch(bool may_start_early) {
  // The next kernel starts once every block has triggered it or ended.
  if (!may_start_early) first_running = cluster_number + 1;
  else if (!starts_early || holds_next) first_running = first_cluster;
  first_cluster = cluster_number + 1, starts_early = may_start_early, any_has_waited = holds_next = false;
}

void end_launch() {
  if (!checking || !starts_early || any_has_waited || cluster_number < first_cluster) return;
  report("early", "", {}, -1, 0, [] {
    return "as in every other, no thread calls T.pdl_sync(); so this kernel may end before the one ahead of it, and "
           "the next one waits for this one alone";
  });
}

void wait_for_predecessor() {
  if (!checking) return;
  any_has_waited = dependences[own_rank].has_waited = true;
  if (!now().follows(predecessor_end())) witness(predecessor_end());
}

void trigger_successor() {
  if (!checking) return;
  Dependence& own = dependences[own_rank];
  own.triggered_early |= !own.has_triggered && !now().follows(predecessor_end());
  own.has_triggered = true;
}

void fence_acquire() { have_acquired[thread()] = true; }

bool has_acquired(int thread) { return have_acquired[thread]; }

bool may_overlap(uint earlier, const Moment& moment) {
  return starts_early && first_running <= earlier && earlier < first_cluster && !moment.follows(predecessor_end());
}

}  // namespace emu
