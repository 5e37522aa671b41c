// cp.async. Its target is poison from the start, as the data might land at any time, and gets the data only at the
// wait.
#include "checks.h"
#include "groups.h"

namespace emu {
namespace {

struct Copy {
  void* shared;
  const void* global;  // Null for zeros.
  int bytes;
};

PerThread<Groups<Copy>> copies;

const EachCluster copies_of_each_cluster([] { copies.reset(); });

void land(const Copy& copy, Event done) {
  note_landing(copy.shared, copy.bytes, done);
  copy.global ? memcpy(copy.shared, copy.global, copy.bytes) : memset(copy.shared, 0, copy.bytes);
}

}  // namespace

void copy_async(void* shared, const void* global, int bytes, bool inside) {
  check(shared, bytes, "copies", Space::shared);
  if (inside) check(global, bytes, "copies", Space::global), count_read(global, bytes);
  if (inside) note(global, bytes, Use::read);
  note_start(shared, bytes, Proxy::generic, true), note_banks(shared, bytes, Use::write);
  memset(shared, poison, bytes);
  copies[thread()].add({shared, inside ? global : nullptr, bytes});
}

void commit_copies() { copies[thread()].commit(); }

void wait_copies(int pending) {
  copies[thread()].finish(pending, [](const Copy& copy) { land(copy, now().own); });
}

std::function<void(Event)> take_copies() {
  return [started = std::exchange(copies[thread()], {})](Event done) mutable {
    started.finish(-1, [&](const Copy& copy) { land(copy, done); });
  };
}

}  // namespace emu
