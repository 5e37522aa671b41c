// TMA: boxes of a tensor and runs of bytes, between global and shared memory, or from one block to another.
#include "checks.h"
#include "groups.h"

namespace emu {
namespace {

PerThread<Groups<std::function<void()>>> stores;

void require_stores_waited() {
  for (int number = 0; number < stores.size(); ++number) {
    if (stores[number].empty()) continue;
    own_rank = rank_of(number);
    stop("race", "", "thread %d%s ends without waiting for its TMA store to read shared memory", in_its_block(number),
         of_block(own_rank).c_str());
  }
}

const EachCluster stores_of_each_cluster(nullptr, require_stores_waited);

// A box, as rows of pieces. A piece is an element, or the least run of fp4 that TMA moves.
class Box {
 public:
  Box(const TensorMap& map, const Coordinates& corner, const void* shared, const char* verb)
      : map_(map), corner_(corner) {
    if (map.dtype == TensorMap::fp4) elements_ = 2, size_ = room_ = 1;
    if (map.dtype == TensorMap::padded_fp4) elements_ = 16, size_ = 8, room_ = 16;
    for (int axis = 1; axis < map.rank; ++axis) rows_ *= map.axes[axis].box;
    if (corner.mode == Coordinates::four_rows) rows_ = 4;
    validate();
    check(shared, bytes(), verb, Space::shared);
    start_ = shared_address(shared);
    if (start_ % 128) fail("misaligned: TMA needs %s at a multiple of 128 bytes", element_name(shared).c_str());
  }

  long bytes() const { return rows_ * pieces() * room_; }
  long padding() const { return rows_ * pieces() * (room_ - size_); }

  // Calls `visit(shared, global, bytes)` for each piece, with null for one past the tensor's edges.
  void each_piece(Callback<void(char*, char*, long)> visit) const {
    Coordinates at = corner_;
    for (long row = 0, number = 0; row < rows_; ++row, advance(at, row)) {
      uint64_t offset = 0;  // It wraps around, as an address does.
      bool has_row = true;
      for (int axis = 1; axis < map_.rank; ++axis) {
        const long index = at.at[axis] + (axis < map_.rank - 1 ? at.offsets[axis - 1] : 0);
        has_row &= 0 <= index && index < map_.axes[axis].extent;
        offset += uint64_t(index) * map_.axes[axis].stride;
      }
      for (long piece = at.at[0] / elements_, end = piece + pieces(); piece < end; ++piece, ++number) {
        char* global = has_row && 0 <= piece && piece * elements_ < map_.axes[0].extent
                           ? map_.start + offset + piece * size_
                           : nullptr;
        if (global) check(global, size_, "copies by TMA", Space::global);
        visit(shared_at(swizzled(start_ + number * room_, map_.span), size_), global, size_);
      }
    }
  }

 private:
  long pieces() const { return map_.axes[0].box / elements_; }

  void advance(Coordinates& at, int row) const {
    if (at.mode == Coordinates::four_rows) return void(at.at[1] = corner_.at[1 + row % 4]);
    for (int axis = 1; axis < map_.rank; ++axis) {
      const TensorMap::Axis& own = map_.axes[axis];
      const long end = map_.is_im2col ? own.extent + own.upper : corner_.at[axis] + own.box;
      if ((at.at[axis] += own.step) < end || axis == map_.rank - 1) return;
      at.at[axis] = map_.is_im2col ? own.lower : corner_.at[axis];
    }
  }

  void validate() const {
    const long row = pieces() * room_;
    if (row % 16 || map_.axes[0].box % elements_ || (map_.span > 16 && row > map_.span))
      fail("a TMA box cannot have rows of %ld bytes with its swizzle", row);
    if (map_.span > 16 && row < map_.span) unsupported("a TMA box that is narrower than its swizzle");
    if (map_.is_im2col != (corner_.mode == Coordinates::im2col))
      fail("im2col needs its own kind of tensor map, and no other copy takes that");
    if (corner_.mode == Coordinates::four_rows ? map_.rank != 2 || map_.axes[1].box != 1 : corner_.count != map_.rank)
      fail("TMA gets %d coordinates for a box of %d axes", corner_.count, map_.rank);
    if (corner_.at[0] % elements_ || corner_.at[0] / elements_ * size_ % 16)
      fail("a TMA box must start at a multiple of 16 bytes, not at column %d", corner_.at[0]);
    for (int axis = 0; axis < map_.rank; ++axis) {
      const TensorMap::Axis& own = map_.axes[axis];
      const int most = map_.is_im2col && axis == 1 ? 1024 : 256, at = corner_.at[axis];
      if (own.box < 1 || own.box > most) fail("a TMA box has extents from 1 to %d, not %d", most, own.box);
      if (axis && own.stride % 16) fail("TMA needs strides in multiples of 16 bytes, not %ld", own.stride);
      if (map_.is_im2col && 0 < axis && axis < map_.rank - 1 && (at < own.lower || at >= own.extent + own.upper))
        fail("im2col starts at pixel %d, outside its bounding box", at);
    }
  }

  TensorMap map_;
  Coordinates corner_;
  uint start_;
  long elements_ = 1, size_ = map_.axes[0].stride, room_ = size_, rows_ = 1;  // `room_` is its size in shared memory.
};

template <class T> void add(void* sum, const void* addend) { *static_cast<T*>(sum) += *static_cast<const T*>(addend); }
using Adder = void (*)(void*, const void*);

Adder adder_of(TensorMap::Dtype dtype) {
  switch (dtype) {
    case TensorMap::u32:
    case TensorMap::s32: return add<uint>;
    case TensorMap::u64: return add<uint64_t>;
    case TensorMap::f16: return add<half_t>;
    case TensorMap::bf16: return add<bfloat16_t>;
    case TensorMap::f32: return add<float>;
    default: unsupported("a TMA reduction of this type");
  }
}

void store(void* global, const void* shared, long bytes, const Moment& asked, Adder adder) {
  note_late_read(shared, bytes, asked, now().own);
  if (!adder) return note_late_write(global, bytes, asked), void(memcpy(global, shared, bytes));
  const Atomic atomic(false);
  count_read(global, bytes), note_late_read(global, bytes, asked, now().own), note_late_write(global, bytes, asked);
  adder(global, shared);
}

void check_bulk(const void* shared, const void* other, long bytes, Space space = Space::global) {
  check(shared, bytes, "copies by TMA", Space::shared);
  check(other, bytes, "copies by TMA", space);
  if ((bytes | reinterpret_cast<long>(shared) | reinterpret_cast<long>(other)) % 16) {
    fail("misaligned: TMA copies whole 16-byte vectors, not %ld bytes at %s", bytes, element_name(other).c_str());
  }
}

// The same bytes land at the same place in each block of the mask. `land` also gets whether its block is the first.
template <class Land> void load(AsyncWrite write, const void* barrier, int mask, Land land) {
  void* const shared = write.target;
  if (mask == no_multicast) {
    visit(barrier, "has TMA signal");
    return write_async(write, barrier, [=](Event done) { land(shared, done, true); });
  }
  for (const int rank : receivers(shared, mask)) {
    write.target = in_block(rank, shared);
    const bool is_first = mask % (1 << rank) == 0;
    send(write, barrier, "multicasts to", [=](Event done) { land(write.target, done, is_first); });
  }
}

}  // namespace

void load_box(const TensorMap& map, Coordinates corner, const void* shared, const void* barrier, int mask) {
  const Box box(map, corner, shared, "loads by TMA");
  const AsyncWrite write{const_cast<void*>(shared), box.bytes(), Proxy::async, box.padding()};
  load(write, barrier, mask, [=, asked = now()](void*, Event done, bool is_first) {
    box.each_piece([&](char* to, const char* from, long bytes) {
      from ? memcpy(to, from, bytes) : memset(to, 0, bytes);
      if (from && is_first) count_read(from, bytes);
      if (from) note_late_read(from, bytes, asked, done);
    });
  });
}

void store_box(const TensorMap& map, Coordinates corner, const void* shared, bool adds) {
  const Box box(map, corner, shared, "stores by TMA");
  if (box.padding()) fail("TMA cannot store fp4 with padding");
  for (int axis = 0; axis < corner.count; ++axis) {
    if (corner.at[axis] < 0) fail("a TMA store cannot start at the negative coordinate %d", corner.at[axis]);
  }
  stores[thread()].add([=, asked = now(), adder = adds ? adder_of(map.dtype) : nullptr] {
    box.each_piece([&](const char* from, char* to, long bytes) {
      if (to) store(to, from, bytes, asked, adder);
    });
  });
}

void load_bulk(void* shared, const void* global, long bytes, const void* barrier, int mask) {
  check_bulk(shared, global, bytes);
  count_read(global, bytes), note(global, bytes, Use::read);
  load({shared, bytes, Proxy::async}, barrier, mask, [=](void* target, Event, bool) { memcpy(target, global, bytes); });
}

void copy_to_block(void* shared, const void* source, int rank, long bytes, const void* barrier) {
  check_bulk(shared, source, bytes, Space::shared);
  void* target = remote(shared, rank);
  arrive_remotely(barrier, rank, bytes);
  const auto land = [=, asked = now()](Event done) {
    note_late_read(source, bytes, asked, done), memcpy(target, source, bytes);
  };
  send({target, bytes, Proxy::async}, barrier, "copies to", land, source);
}

void store_bulk(void* global, const void* shared, long bytes, bool adds_floats) {
  check_bulk(shared, global, bytes);
  stores[thread()].add([=, asked = now(), step = adds_floats ? 4 : bytes] {
    for (long at = 0; at < bytes; at += step)
      store(static_cast<char*>(global) + at, static_cast<const char*>(shared) + at, step, asked,
            adds_floats ? add<float> : nullptr);
  });
}

void commit_stores() { stores[thread()].commit(); }

void wait_stores(int pending) {
  if (stores[thread()].due(pending)) pause();  // Whoever would overwrite the source gets the chance.
  stores[thread()].finish(pending, [](auto& operation) { operation(); });
}

}  // namespace emu
