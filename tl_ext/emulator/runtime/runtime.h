// What the runtime's parts share.
#pragma once
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "async_api.h"

namespace emu {

// A function that the callee does not keep. This compiles in a fraction of std::function's time.
template <class> class Callback;
template <class Result, class... Argument> class Callback<Result(Argument...)> {
 public:
  template <class Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* own, Argument... given) -> Result {
          return (*static_cast<const Function*>(own))(given...);
        }) {}
  Result operator()(Argument... given) const { return call_(function_, given...); }

 private:
  const void* function_;
  Result (*call_)(const void*, Argument...);
};

// ---- main.cpp

// For job.py to read.
void save(const std::string& file, const std::string& bytes);

// ---- threads.cpp

// Ends the process with a message that says which thread, if one is running.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail_in(int thread, const std::string& words);
// The same for a fault in the kernel, which is a finding of this kind if the kernel is being checked.
[[noreturn]] void stop(const char* kind, const std::string& buffer, const char* format, ...)
    __attribute__((format(printf, 3, 4)));
std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));

// A kernel without clusters has clusters of one block.
constexpr int most_blocks = 16, most_block_threads = 1024, most_threads = most_blocks * most_block_threads;
extern dim3 cluster_dims;
extern int cluster_size, block_threads;
// Threads are numbered through the cluster. Each block starts a new warpgroup, `block_stride` after the last block.
extern int block_stride;
int thread();
inline int rank_of(int thread) { return thread / block_stride; }
inline int in_its_block(int thread) { return thread % block_stride; }
// The block whose memory an instruction means. It is the running thread's, except while one of these lives.
extern int own_rank;
struct AsBlock {
  explicit AsBlock(int rank) { own_rank = rank; }
  ~AsBlock() { own_rank = before; }
  const int before = own_rank;
};

bool has_started(int rank);
bool has_exited(int rank);
bool has_ended(int thread);
// As in "block (1, 0, 0)".
std::string block_name(int rank);
// As in " of block (1, 0, 0)", or nothing if it is the only one.
std::string of_block(int rank);

// Runs a grid, one cluster after the other.
void launch(int kernel, void* const* arguments);
// Takes the next cluster out of the grid, if one is left, and gives its first block.
bool take_cluster(dim3& corner);

// Suspends this thread. `what` names the thing that it waits for, should that never come.
struct Awaited {
  std::string name, state;
};
void wait_until(Callback<bool()> holds, Callback<Awaited()> what);

// Suspends this thread until the lanes have gathered. Then `run` gets each one's `operands`, or null for an absent
// lane.
struct Gathering {
  const char* name;
  void (*run)(void* const* operands);
  uint64_t mask;
  bool needs_whole_warp;
  const void* site;
};
void gather(const Gathering& gathering, void* operands);

// As `pause`, but those that pause go on first.
void go_last();

// Declared at namespace scope, it calls `before` and `after` around each cluster. Either may be null.
struct EachCluster {
  void (*before)(), (*after)();
  mutable const EachCluster* next = nullptr;
  explicit EachCluster(void (*before)(), void (*after)() = nullptr);
};

// A value for each `threads` of the cluster. It compiles in a fraction of a vector's time.
template <class T, int threads = 1> class PerThread {
 public:
  T& operator[](int index) { return values_[index]; }
  int size() const { return cluster_size * block_stride / threads; }
  void reset() {
    for (int index = 0; index < size(); ++index) values_[index] = T();
  }

 private:
  T values_[most_threads / threads];
};

// ---- memory.cpp

enum class Space { global, shared, registers };

constexpr int poison = 0xFF;  // NaN in every float that has one there, and -1.

constexpr long shared_capacity = 256 * 1024;

struct Window {
  std::string name;
  Space space;
  char* start;
  long bytes, stride;  // Each thread's registers are `stride` after the last's.
  int itemsize;
  long shared_offset = 0, bytes_read = 0;
  // These are for checks. A tensor is new if it holds nothing at the start, and an input if it is read unwritten.
  bool is_new = false, is_input = false;
  void* history = nullptr;
};

// Null for an address that is in no buffer. The tensors have the first numbers.
Window* window_of(const void* address);
int window_count();
Window& window_number(int number);
int number_of(const Window& window);
const Window& shared_window_at(long offset);
// For an address in shared memory: the rank of its block, its place there, and the same place in another block.
int owner_of(const void* address);
long shared_offset(const void* address);
char* in_block(int rank, const void* address);

void reserve(int tensors, int sites);
void map_tensor(int number, const std::string& name, const std::string& file, long bytes, int itemsize);
void set_shared_bytes(long dynamic, long limit);

// Fails unless the bytes lie in one buffer. With a `space`, the buffer must be there.
void check(const void* address, long bytes, const char* verb);
void check(const void* address, long bytes, const char* verb, Space space);

void count_read(const void* address, long bytes);

long element_of(const void* address);
// As in "full[2]".
std::string element_name(const void* address);
// The inverse of shared_address.
char* shared_at(uint address, long bytes);

// ---- mbarrier.cpp

// Runs the operation when a thread needs the barrier to move on.
void defer(const void* barrier, std::function<void()> operation);
// An asynchronous unit's arrival.
void count_arrival(const void* barrier);

// ---- cluster.cpp. These are null unless the kernel calls for that part of the runtime.

// The running thread has reached its end.
[[gnu::weak]] void leave_cluster();
// The running thread uses this shared memory now. If that is another block's, the block must be running.
[[gnu::weak]] void visit(const void* address, const char* verb);

// ---- descriptors.cpp

// The hardware XORs bits 7 and up of an address into its bits 4 and up, within `span` bytes.
uint swizzled(uint address, int span);

struct SharedMatrix {
  uint64_t descriptor;
  int span;
  bool transposed;
};

// Reads `rows` of M or N, from row `first`, by `depth` of K. Element (row, k) goes to to[row * row_step + k * k_step].
// `on_read` gets each 16 bytes.
void read_matrix(const SharedMatrix&, Type, int first, int rows, int depth, double* to, int row_step, int k_step,
                 Callback<void(const char*)> on_read);

// ---- numbers.cpp

int bits_in(Type type);
inline int size_of(Type type) { return bits_in(type) / 8; }
double read(Type type, const void* elements, int index);
// Rounds to the type. `short_sums` first cuts the value to 14 significant bits.
void write(Type type, void* elements, int index, double value, bool short_sums = false);
// c[m, n] += a[m, k] b[k, n], all row-major. n is a multiple of 8.
void accumulate(int m, int n, int k, const double* a, const double* b, double* c);

}  // namespace emu
