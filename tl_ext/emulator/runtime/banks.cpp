// Gathers the lanes' accesses to shared memory into a warp's instructions, and counts each distinct pattern.
// What a pattern costs is the target's business.
#include <map>
#include <unordered_map>

#include "checks.h"

namespace emu {
namespace {

struct Pattern {
  const Window* window;
  int line, bytes;
  int writes, is_matrix;  // As bools they would leave a gap.
  int addresses[64];      // -1 for a lane that takes no part.

  bool operator<(const Pattern& other) const { return memcmp(this, &other, sizeof(Pattern)) < 0; }
};

struct Instruction {
  Pattern pattern;
  int warp, lanes;
};

struct Tally {
  std::string buffer;
  long count;
  int warp, element;  // Of the first one, and its first lane.
};

std::unordered_map<uint64_t, Instruction> unfinished;
std::map<Pattern, Tally> tallies;

void tally(Instruction& instruction) {
  constexpr int widest_line = 256;
  auto& addresses = instruction.pattern.addresses;
  const Window& window = *instruction.pattern.window;
  int lane = 0;
  while (addresses[lane] < 0) ++lane;
  const int first = addresses[lane];
  int least = first;
  for (const int address : addresses) least = address < 0 ? least : std::min(least, address);
  for (int& address : addresses) address -= address < 0 ? 0 : least / widest_line * widest_line;
  Tally& own = tallies[instruction.pattern];
  if (!own.count++)
    own = {window.name, 1, instruction.warp % (block_stride / warpSize),
           int(first - window.shared_offset) / window.itemsize};
}

const EachCluster banks_of_each_cluster(nullptr, [] {
  for (auto& [key, instruction] : unfinished) tally(instruction);
  unfinished.clear();
});

}  // namespace

void note_banks(const void* address, long bytes, Use use, bool is_matrix) {
  const Window* window = checking ? window_of(address) : nullptr;
  if (!window || window->space != Space::shared || is_in_atomic() || owner_of(address) != own_rank) return;
  const int warp = thread() / warpSize, size = std::min(bytes & -bytes, 16L);
  const long start = shared_offset(address);
  for (long offset = start; offset < start + bytes; offset += size) {
    const uint64_t key = mixed(mixed(statement(), warp), uint64_t(window) + 2 * size + (use == Use::write));
    Instruction& own = unfinished[key];
    if (!own.lanes) {
      own = {{window, now().line, size, use == Use::write, is_matrix}, warp};
      memset(own.pattern.addresses, -1, sizeof(own.pattern.addresses));
    }
    own.pattern.addresses[thread() % warpSize] = offset;
    if (++own.lanes == warpSize) tally(own), unfinished.erase(key);
  }
}

void save_patterns() {
  std::string lines;
  for (const auto& [p, tally] : tallies) {
    lines += tally.buffer + text(" %ld %d %d %d %d %d %d", tally.count, tally.warp, tally.element, p.line, p.bytes,
                                 p.writes, p.is_matrix);
    for (int lane = 0; lane < warpSize; ++lane) lines += text(" %d", p.addresses[lane]);
    lines += '\n';
  }
  save("patterns", lines);
}

}  // namespace emu
