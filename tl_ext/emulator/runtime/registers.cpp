// Which registers hold a value, and which a wgmma is using or may not see yet.
#include "checks.h"

namespace emu {
namespace {

// Of one byte.
struct State {
  bool is_set;
  ushort writers, readers;  // The wgmmas under way.
  uint fences;              // Those that the thread had made at its last ordinary access.
};

PerThread<uint> wgmma_fences;

const EachCluster wgmma_fences_of_each_cluster([] { wgmma_fences.reset(); });

State* states_of(Window& window, const void* address) {
  if (!window.history) window.history = zeros<State>(most_threads * window.stride);
  return static_cast<State*>(window.history) + (static_cast<const char*>(address) - window.start);
}

void complain(const char* kind, const Window& window, const void* address, long byte, const char* words) {
  const long element = ((static_cast<const char*>(address) - window.start) % window.stride + byte) / window.itemsize;
  report(kind, window.name, {element}, thread(), now().line,
         [&] { return thread_name(thread(), now().line) + " " + words; });
}

constexpr auto unset = "reads {}, which nothing has written";

}  // namespace

void use_registers(Window& window, const void* address, long bytes, Use use) {
  State* states = states_of(window, address);
  for (long i = 0; i < bytes; ++i) {
    State& state = states[i];
    if (state.writers) return complain("race", window, address, i, "uses {} while a wgmma is still writing it");
    if (use == Use::read && !state.is_set) return complain("uninitialised", window, address, i, unset);
    if (use == Use::write && state.readers)
      return complain("race", window, address, i, "writes {} while a wgmma is still reading it");
    state.is_set = true, state.fences = wgmma_fences[thread()];
  }
}

void fence_wgmmas() { ++wgmma_fences[thread()]; }

void lend_registers(const void* address, long bytes, bool are_read, bool are_written) {
  Window* window = checking ? window_of(address) : nullptr;
  if (!window) return;
  State* states = states_of(*window, address);
  for (long i = 0; i < bytes; ++i) {
    State& state = states[i];
    if (are_read && !state.is_set) complain("uninitialised", *window, address, i, unset);
    if (are_written ? state.readers : state.writers)
      complain("race", *window, address, i, "gives a wgmma {}, which another is still using");
    if (state.fences == wgmma_fences[thread()])
      complain("missing_fence", *window, address, i,
               "gives a wgmma {}, with no T.warpgroup_arrive() since its last use");
    state.is_set = true, ++(are_written ? state.writers : state.readers);
  }
}

void return_registers(const void* address, long bytes, bool are_written) {
  Window* window = checking ? window_of(address) : nullptr;
  if (!window) return;
  State* states = states_of(*window, address);
  for (long i = 0; i < bytes; ++i) {
    ushort& users = are_written ? states[i].writers : states[i].readers;
    users -= users > 0;  // An array that is declared again has none.
  }
}

void forget_registers(Window& window, const void* start) {
  if (checking) memset(states_of(window, start), 0, window.bytes * sizeof(State));
}

}  // namespace emu
