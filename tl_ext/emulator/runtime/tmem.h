// What tensor memory and the tensor core know of each other. An address has a lane in its high half, and a column in
// its low half.
#pragma once
#include "checks.h"

namespace emu {

constexpr int tmem_lanes = 128, tmem_columns = 512;

struct Columns {
  int first, count;

  bool overlaps(Columns other) const {
    return count && other.count && first < other.first + other.count && other.first < first + count;
  }
};

// ---- tmem.cpp

// In `own_rank`'s, for an access that was asked for at that moment.
uint* tmem_cells(int lane, Columns columns, const Moment& asked, bool reads, bool writes);
void require_allocated(Columns columns, const char* what);
// All of a kernel's tcgen05 instructions must agree on whether they are for a pair of blocks.
void require_group(bool is_paired);

// ---- tcgen05.cpp

// No instruction that is under way may be writing the columns, nor reading them if this one `writes`.
void require_idle(Columns columns, const char* what, bool writes);

}  // namespace emu
