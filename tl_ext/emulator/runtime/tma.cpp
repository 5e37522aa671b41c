// TMA: boxes of a tensor and runs of bytes, between global and shared memory, or from one block to another.
#include "checks.h"
#include "groups.h"

namespace emu {
namespace {

std::vector<Groups<std::function<void()>>> stores;

void require_stores_waited() {
  for (int number = 0; number < int(stores.size()); ++number) {
    if (stores[number].empty()) continue;
    own_rank = rank_of(number);
    stop("race", "", "thread %d%s ends without waiting for its TMA store to read shared memory", in_its_block(number),
         of_block(own_rank).c_str());
  }
}

const EachCluster stores_of_each_cluster([] { stores.resize(cluster_size * block_stride); }, require_stores_waited);

long box_bytes(const TensorMap& map) {
  long bytes = map.strides[0];
  for (int axis = 0; axis < map.rank; ++axis) bytes *= map.box[axis];
  return bytes;
}

uint checked_start(const TensorMap& map, Coordinates corner, const void* shared, const char* verb) {
  if (corner.count != map.rank) fail("TMA gets %d coordinates for a tensor of %d axes", corner.count, map.rank);
  if (corner.at[0] * map.strides[0] % 16)
    fail("a TMA box must start at a multiple of 16 bytes, not at column %d", corner.at[0]);
  check(shared, box_bytes(map), verb, Space::shared);
  if (shared_address(shared) % 128)
    fail("misaligned: TMA needs %s at a multiple of 128 bytes", element_name(shared).c_str());
  return shared_address(shared);
}

// Calls `visit(shared, global)` for each element of the box, with null for one past the tensor's edges.
template <class Visit> void each_element(const TensorMap& map, Coordinates corner, uint start, Visit visit) {
  const long size = map.strides[0];
  for (long number = 0, count = box_bytes(map) / size; number < count; ++number) {
    long rest = number;
    uint64_t offset = 0;  // It wraps around, as an address does.
    bool inside = true;
    for (int axis = 0; axis < map.rank; rest /= map.box[axis++]) {
      const long index = corner.at[axis] + rest % map.box[axis];
      inside &= 0 <= index && index < map.extents[axis];
      offset += uint64_t(index) * map.strides[axis];
    }
    if (inside) check(map.start + offset, size, "copies by TMA", Space::global);
    visit(shared_at(swizzled(start + number * size, map.span), size), inside ? map.start + offset : nullptr);
  }
}

void store(void* global, const void* shared, long bytes, const Moment& asked) {
  note_late_read(shared, bytes, asked, now().own), note_late_write(global, bytes, asked);
  memcpy(global, shared, bytes);
}

void check_bulk(const void* shared, const void* other, long bytes, Space space = Space::global) {
  check(shared, bytes, "copies by TMA", Space::shared);
  check(other, bytes, "copies by TMA", space);
  if ((bytes | reinterpret_cast<long>(shared) | reinterpret_cast<long>(other)) % 16) {
    fail("misaligned: TMA copies whole 16-byte vectors, not %ld bytes at %s", bytes, element_name(other).c_str());
  }
}

// The same bytes land at the same place in each block of the mask. `land` also gets whether its block is the first.
template <class Land> void load(void* shared, long bytes, const void* barrier, int mask, Land land) {
  if (mask == no_multicast)
    return write_async(shared, bytes, Proxy::async, barrier, [=](Event done) { land(shared, done, true); });
  if (!mask || mask >> cluster_size)
    stop("out_of_bounds", window_of(shared)->name, "it multicasts to %s with the mask %#x, in a cluster of %d",
         element_name(shared).c_str(), mask, cluster_size);
  for (int rank = 0; rank < cluster_size; ++rank) {
    if (!(mask >> rank & 1)) continue;
    void* target = in_block(rank, shared);
    const bool is_first = mask % (1 << rank) == 0;
    send(target, bytes, Proxy::async, barrier, "multicasts to", [=](Event done) { land(target, done, is_first); });
  }
}

}  // namespace

void validate(const TensorMap& map) {
  const long row = map.box[0] * map.strides[0];
  if (row % 16 || (map.span > 16 && row > map.span))
    fail("a TMA box cannot have rows of %ld bytes with its swizzle", row);
  if (map.span > 16 && row < map.span) unsupported("a TMA box that is narrower than its swizzle");
  for (int axis = 0; axis < map.rank; ++axis) {
    if (map.box[axis] < 1 || map.box[axis] > 256) fail("a TMA box has extents from 1 to 256, not %d", map.box[axis]);
    if (axis && map.strides[axis] % 16) fail("TMA needs strides in multiples of 16 bytes, not %ld", map.strides[axis]);
  }
}

void load_box(const TensorMap& map, Coordinates corner, const void* shared, const void* barrier, int mask) {
  const uint start = checked_start(map, corner, shared, "loads by TMA");
  load(const_cast<void*>(shared), box_bytes(map), barrier, mask, [=, asked = now()](void*, Event done, bool is_first) {
    each_element(map, corner, start, [&](char* to, const char* from) {
      from ? memcpy(to, from, map.strides[0]) : memset(to, 0, map.strides[0]);
      if (from && is_first) count_read(from, map.strides[0]);
      if (from) note_late_read(from, map.strides[0], asked, done);
    });
  });
}

void store_box(const TensorMap& map, Coordinates corner, const void* shared) {
  const uint start = checked_start(map, corner, shared, "stores by TMA");
  for (int axis = 0; axis < map.rank; ++axis) {
    if (corner.at[axis] < 0) fail("a TMA store cannot start at the negative coordinate %d", corner.at[axis]);
  }
  stores[thread()].add([=, asked = now()] {
    each_element(map, corner, start, [&](const char* from, char* to) {
      if (to) store(to, from, map.strides[0], asked);
    });
  });
}

void load_bulk(void* shared, const void* global, long bytes, const void* barrier, int mask) {
  check_bulk(shared, global, bytes);
  count_read(global, bytes), note(global, bytes, Use::read);
  load(shared, bytes, barrier, mask, [=](void* target, Event, bool) { memcpy(target, global, bytes); });
}

void copy_to_block(void* shared, const void* source, int rank, long bytes, const void* barrier) {
  check_bulk(shared, source, bytes, Space::shared);
  void* target = remote(shared, rank);
  arrive_remotely(barrier, rank, bytes);
  const auto land = [=, asked = now()](Event done) {
    note_late_read(source, bytes, asked, done), memcpy(target, source, bytes);
  };
  send(target, bytes, Proxy::async, barrier, "copies to", land, source);
}

void store_bulk(void* global, const void* shared, long bytes) {
  check_bulk(shared, global, bytes);
  stores[thread()].add([=, asked = now()] { store(global, shared, bytes, asked); });
}

void commit_stores() { stores[thread()].commit(); }

void wait_stores(int pending) {
  if (stores[thread()].due(pending)) pause();  // Whoever would overwrite the source gets the chance.
  stores[thread()].finish(pending, [](auto& operation) { operation(); });
}

}  // namespace emu
