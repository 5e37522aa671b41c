// What the runtime's parts share.
#pragma once
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "api.h"

namespace emu {

// ---- threads.cpp

// Ends the process with a message that says which thread, if one is running.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));

constexpr int most_threads = 1024;
int thread();

// Runs a grid, one block after the other.
void launch(int kernel, void* const* arguments);

// Suspends this thread. `what` names the thing that it waits for, should that never come.
void wait_until(const std::function<bool()>& holds, const std::function<std::string()>& what);

// Suspends this thread until the lanes have gathered. Then `run` gets each one's `operands`, or null for an absent lane.
struct Gathering {
  const char* name;
  void (*run)(void* const* operands);
  uint64_t mask;
  bool needs_whole_warp;
  const void* site;
};
void gather(const Gathering& gathering, void* operands);

// Declared at namespace scope, it calls `reset` before each block.
struct EachBlock {
  explicit EachBlock(void (*reset)());
};

// ---- memory.cpp

enum class Space { global, shared, registers };

constexpr int poison = 0xFF;  // NaN in every float that has one there, and -1.

void reserve(int tensors, int sites);
void* map_tensor(int number, const std::string& name, const std::string& file, long bytes, int itemsize);
void set_shared_bytes(long dynamic, long limit);

// Fails unless the bytes lie in one buffer. With a `space`, the buffer must be there.
void check(const void* address, long bytes, const char* verb);
void check(const void* address, long bytes, const char* verb, Space space);

// ---- numbers.cpp

int size_of(Type type);
double read(Type type, const void* elements, int index);
// Rounds to the type. `short_sums` first cuts the value to 14 significant bits.
void write(Type type, void* elements, int index, double value, bool short_sums = false);
// c[m, n] += a[m, k] b[k, n], all row-major.
void accumulate(int m, int n, int k, const double* a, const double* b, double* c);

}  // namespace emu
