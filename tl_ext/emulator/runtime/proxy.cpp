// TMA and the tensor cores reach shared memory by the async proxy. They see an ordinary store only if a proxy fence
// lies between the two. Any thread may make it, after the store and before their instruction.
#include <algorithm>

#include "checks.h"

namespace emu {
namespace {

PerThread<std::vector<Moment>> fences;  // Each thread's, in order.
Moment last_asked;
Clock fenced;  // What the fences before that moment follow.

const EachCluster fences_of_each_cluster([] { fences.reset(), last_asked = {}; });

void gather_fences(const Moment& asked) {
  last_asked = asked, fenced.clear();
  const Clock* last = nullptr;
  for (int thread = 0; thread < fences.size(); ++thread) {
    const auto& own = fences[thread];
    const auto end =
        std::partition_point(own.begin(), own.end(), [&](const Moment& fence) { return asked.follows(fence.own); });
    if (end == own.begin()) continue;
    const Moment& fence = end[-1];
    if (fence.clock.get() != last) learn(fenced, *(last = fence.clock.get()));
    learn(fenced, Event{fence.own.actor, fence.own.epoch - 1});
  }
}

}  // namespace

void fence_proxy() {
  if (checking) next_epoch(), fences[thread()].push_back(now());
}

bool is_fenced(Event store, const Moment& asked) {
  if (asked.clock != last_asked.clock || asked.own != last_asked.own) gather_fences(asked);
  return store.actor < int(fenced.size()) && store.epoch <= fenced[store.actor];
}

}  // namespace emu
