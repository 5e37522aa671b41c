// cp.async. Its target is poison from the start, as the data might land at any time, and gets the data only at the wait.
#include <deque>

#include "runtime.h"

namespace emu {
namespace {

struct Copy {
  void* shared;
  const void* global;  // Null for zeros.
  int bytes;
  long group;
};

struct Queue {
  std::deque<Copy> copies;
  long committed;
};

Queue queues[most_threads];

const EachBlock each_block([] {
  for (Queue& queue : queues) queue.copies.clear();
});

}  // namespace

void copy_async(void* shared, const void* global, int bytes, bool inside) {
  check(shared, bytes, "copies", Space::shared);
  if (inside) check(global, bytes, "copies", Space::global);
  memset(shared, poison, bytes);
  Queue& queue = queues[thread()];
  queue.copies.push_back({shared, inside ? global : nullptr, bytes, queue.committed});
}

void commit_copies() { ++queues[thread()].committed; }

void wait_copies(int pending) {
  Queue& queue = queues[thread()];
  for (; !queue.copies.empty() && queue.copies.front().group < queue.committed - pending; queue.copies.pop_front()) {
    const Copy& copy = queue.copies.front();
    copy.global ? memcpy(copy.shared, copy.global, copy.bytes) : memset(copy.shared, 0, copy.bytes);
  }
}

}  // namespace emu
