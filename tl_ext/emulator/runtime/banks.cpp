// Gathers the lanes' accesses to shared memory into a warp's instructions, and counts each distinct pattern.
// What a pattern costs is the target's business.
#include <algorithm>
#include <fstream>
#include <map>
#include <unordered_map>

#include "checks.h"

namespace emu {
namespace {

struct Pattern {
  const Window* window;
  int line, bytes;
  bool writes, is_matrix;
  std::vector<int> addresses;  // -1 for a lane that takes no part.

  auto operator<=>(const Pattern&) const = default;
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
  const int first = *std::find_if(addresses.begin(), addresses.end(), [](int address) { return address >= 0; });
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
    if (!own.lanes) own = {{window, now().line, size, use == Use::write, is_matrix, std::vector(warpSize, -1)}, warp};
    own.pattern.addresses[thread() % warpSize] = offset;
    if (++own.lanes == warpSize) tally(own), unfinished.erase(key);
  }
}

void save_patterns() {
  std::ofstream file("patterns");
  for (const auto& [p, tally] : tallies) {
    file << tally.buffer << ' ' << tally.count << ' ' << tally.warp << ' ' << tally.element << ' ' << p.line << ' '
         << p.bytes << ' ' << p.writes << ' ' << p.is_matrix;
    for (const int address : p.addresses) file << ' ' << address;
    file << '\n';
  }
}

}  // namespace emu
