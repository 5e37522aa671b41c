// TileLang's inclusive scans. A warp takes a line of a tile, one element for each lane at a time.
#pragma once
#include "library.h"

namespace portable {

template <class Op, bool reverse, class T>
TL_DEVICE void scan_line(const T* from, T* to, int count, int from_step, int to_step, int width) {
  const int own = lane() % width, forward = reverse ? -1 : 1, turns = (count + width - 1) / width;
  const int before = reverse ? width - 1 - own : own;  // The lanes whose elements come before this one's.
  T carry = {};
  for (int turn = 0; turn < turns; ++turn) {
    const int index = (reverse ? turns - 1 - turn : turn) * width + own;
    T value = index < count ? from[index * from_step] : T{};
    for (int by = 1; by < width; by *= 2) {
      const T other = from_lane(value, by <= before ? lane() - forward * by : lane());
      if (by <= before && index - forward * by < count) value = Op()(value, other);
    }
    if (turn) value = Op()(value, carry);
    if (index < count) to[index * to_step] = value;
    carry = from_lane(value, lane() + forward * (width - 1 - before));
  }
}

template <class Op, int threads, int axis, bool reverse, int first> struct Scan {
  template <class T> static TL_DEVICE void run(const T* from, T* to, int rows, int cols, int from_row, int to_row) {
    const int width = threads < warpSize ? threads : warpSize;
    for (int line = (threadIdx.x - first) / width; line < (axis ? rows : cols); line += threads / width) {
      if (axis) scan_line<Op, reverse>(from + line * from_row, to + line * to_row, cols, 1, 1, width);
      else scan_line<Op, reverse>(from + line, to + line, rows, from_row, to_row, width);
    }
  }
  template <class T> static TL_DEVICE void run(const T* from, T* to, int rows, int cols) {
    run(from, to, rows, cols, cols, cols);
  }
  template <class T> static TL_DEVICE void run(const T* from, T* to, int count) { run(from, to, 1, count); }
};

}  // namespace portable

namespace tl {

#define PORTABLE_SCANS(Name)                                                     \
  template <int threads, int axis = 0, bool reverse = false, int first = 0>      \
  using Cum##Name##2D = portable::Scan<Name##Op, threads, axis, reverse, first>; \
  template <int threads, bool reverse = false, int first = 0>                    \
  using Cum##Name##1D = Cum##Name##2D < threads,                                 \
        1, reverse, first > ;
PORTABLE_SCANS(Sum)
PORTABLE_SCANS(Max)

}  // namespace tl
