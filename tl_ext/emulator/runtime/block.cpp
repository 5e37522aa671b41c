// The rarer instructions on a whole block and its shared memory.
#include "checks.h"

namespace emu {

int count_at_barrier(bool vote) {
  static int counts[most_blocks];
  int& count = counts[own_rank];
  count += vote;
  barrier(0, 0);
  const int all = count;
  barrier(0, 0);
  count = 0;
  barrier(0, 0);
  return all;
}

void zero_shared(void* shared, long bytes) {
  check(shared, bytes, "clears", Space::shared);
  if ((bytes | shared_address(shared)) % 8)
    fail("misaligned: st.bulk clears whole 8-byte words, not %ld bytes at %s", bytes, element_name(shared).c_str());
  note(shared, bytes, Use::write);
  memset(shared, 0, bytes);
}

}  // namespace emu
