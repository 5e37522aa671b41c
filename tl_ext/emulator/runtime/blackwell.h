// TileLang's calls of tcgen05, for one block and with both operands in shared memory.
#pragma once
#include "hopper.h"

namespace tl {

using Tcgen05SMemDescriptor = Descriptor<4>;

inline void initialize_tcgen05_descriptor(Tcgen05SMemDescriptor& descriptor, const void* start, int leading, int stride,
                                          uint64_t base_offset, uint64_t leading_is_absolute, uint64_t swizzle) {
  descriptor.describe(start, leading, stride,
                      1ul << 46 | base_offset << 49 | leading_is_absolute << 52 | swizzle << 61);
}

template <bool paired = false> void tmem_allocate(uint* address, int columns) {
  if (paired) emu::unsupported("tcgen05 on pairs of blocks");
  emu::allocate_tmem(address, columns);
}
template <bool = false> void tmem_deallocate(uint* address, int columns) { emu::free_tmem(*address, columns); }

// A warp calls these, and they elect one lane.
#define TCGEN05_MMA(name, stationary)                                                                         \
  template <emu::Type kind, bool = false>                                                                     \
  void name(uint64_t a, uint64_t b, uint address, uint accumulates, uint instruction, int m0, int m1, int m2, \
            int m3) {                                                                                         \
    if (m0 || m1 || m2 || m3) emu::unsupported("the lane masks of tcgen05.mma");                              \
    if (portable::lane() == 0) emu::start_tcgen05(kind, instruction, a, b, address, accumulates, stationary); \
  }
TCGEN05_MMA(tcgen05mma_ss, false)
TCGEN05_MMA(tcgen05mma_ws_ss, true)

template <bool = false> void tcgen05_mma_arrive(const void* barrier) {
  if (portable::lane() == 0) emu::arrive_after_tcgen05(barrier);
}

#define TMEM_MOVE(name, stores)                                                                    \
  template <int columns, bool packs> void name(uint address, uint offset, const void* registers) { \
    if (packs) emu::unsupported("the 16-bit packing of " #name);                                   \
    emu::move_tmem(address + offset, (uint*)registers, columns, stores);                           \
  }
TMEM_MOVE(tcgen05_ld_32dp32bNx, false)
TMEM_MOVE(tcgen05_st_32dp32bNx, true)

inline void tcgen05_before_thread_sync() {}
inline void tcgen05_after_thread_sync() {}

}  // namespace tl
