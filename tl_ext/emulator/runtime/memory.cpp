// Each buffer lies in the middle of a huge, otherwise empty window, so an address says which buffer it was meant for.
// Shared buffers are windows on one piece of memory for each block of the cluster, and these lie far apart.
// The compiler's thread sanitizer reports every access to us.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "checks.h"

namespace emu {
namespace {

constexpr long window_bytes = 1L << 35;
constexpr long block_distance = 1021L << 20;  // No likely stray index leads from one block to the next.

char* arena;
std::vector<Window> windows;
int first_site, shared_file;
char* shared_memory;
long dynamic_bytes, shared_end, shared_limit;

const EachCluster memory_of_each_cluster([] {
  for (int rank = 0; rank < cluster_size; ++rank) memset(shared_memory + rank * block_distance, poison, shared_limit);
});

char* map(int window, long bytes, int file, int rank = 0) {
  char* middle = arena + window * window_bytes + window_bytes / 2 + rank * block_distance;
  const int flags = MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED);
  if (bytes > window_bytes / 2) fail("the emulator takes buffers of up to %ld bytes, not %ld", window_bytes / 2, bytes);
  if (bytes && mmap(middle, bytes, PROT_READ | PROT_WRITE, flags, file, rank * bytes) == MAP_FAILED)
    fail("cannot map a buffer");
  return middle;
}

// Gives the first block's.
char* map_blocks(int window) {
  for (int rank = 1; rank < cluster_size; ++rank) map(window, shared_capacity, shared_file, rank);
  return map(window, shared_capacity, shared_file);
}

long from_middle(const void* address) {
  return (static_cast<const char*>(address) - arena) % window_bytes - window_bytes / 2;
}

// TileLang declares the memory of `full` as `full_mem`.
std::string without_suffix(const std::string& name) {
  return name.size() > 4 && name.substr(name.size() - 4) == "_mem" ? name.substr(0, name.size() - 4) : name;
}

void map_shared(int site, const char* name, long offset, long bytes, int itemsize) {
  if (shared_end > shared_limit)
    fail("the kernel needs %ld bytes of shared memory, and its target has %ld", shared_end, shared_limit);
  char* start = map_blocks(first_site + site) + offset;
  windows[first_site + site] = {without_suffix(name), Space::shared, start, bytes, 0, itemsize, offset};
}

[[gnu::noinline]] void refuse(const Window& window, long offset, long bytes, const char* verb) {
  const long element = offset / window.itemsize, elements = window.bytes / window.itemsize;
  if (0 <= offset && offset + bytes <= window.bytes)
    stop("out_of_bounds", window.name, "misaligned: it %s %ld bytes at element %ld of %s", verb, bytes, element,
         window.name.c_str());
  if (!checking)
    fail("out of bounds: it %s %ld bytes at element %ld of %s, which has %ld elements", verb, bytes, element,
         window.name.c_str(), elements);
  report("out_of_bounds", window.name, {element}, thread(), now().line, [&] {
    return thread_name(thread(), now().line) +
           text(" %s %ld bytes at {}, and it has %ld elements", verb, bytes, elements);
  });
  stop_checking();
}

void check_in(const Window& window, const void* address, long bytes, const char* verb) {
  long offset = static_cast<const char*>(address) - window.start - window.stride * thread();
  if (cluster_size > 1 && window.space == Space::shared) offset -= owner_of(address) * block_distance;
  const bool is_vector = window.space != Space::registers && 0 < bytes && bytes <= 16 && !(bytes & (bytes - 1));
  if (offset < 0 || offset + bytes > window.bytes ||
      (is_vector && reinterpret_cast<unsigned long>(address) & (bytes - 1)))
    refuse(window, offset, bytes, verb);
}

void on_signal(int number, siginfo_t* info, void*) {
  if (number == SIGVTALRM)
    stop("deadlock", "", "the kernel does not end; %s run one at a time here, so none can wait for another",
         cluster_size > 1 ? "clusters" : "blocks");
  if (number == SIGFPE) fail("it divides an integer by zero");
  check(info->si_addr, 1, "touches");
  stop("out_of_bounds", "", "it crashed (%s) at an address that is in no buffer", strsignal(number));
}

}  // namespace

Window* window_of(const void* address) {
  const unsigned long number =
      (reinterpret_cast<unsigned long>(address) - reinterpret_cast<unsigned long>(arena)) / window_bytes;
  return number < windows.size() ? &windows[number] : nullptr;
}

int window_count() { return windows.size(); }

Window& window_number(int number) { return windows[number]; }

int number_of(const Window& window) { return &window - windows.data(); }

const Window& shared_window_at(long offset) {
  const Window* found = &windows[first_site];
  for (const Window& window : windows) {
    const bool is_nearer =
        found->space != Space::shared || !found->start || window.shared_offset > found->shared_offset;
    if (window.space == Space::shared && window.start && window.shared_offset <= offset && is_nearer) found = &window;
  }
  return *found;
}

int owner_of(const void* address) {
  if (cluster_size == 1) return 0;
  return std::clamp<long>((from_middle(address) + block_distance / 2) / block_distance, 0, cluster_size - 1);
}

long shared_offset(const void* address) { return from_middle(address) - owner_of(address) * block_distance; }

char* in_block(int rank, const void* address) {
  return const_cast<char*>(static_cast<const char*>(address)) + (rank - owner_of(address)) * block_distance;
}

void reserve(int tensors, int sites) {
  first_site = tensors;
  windows = std::vector<Window>(tensors + sites);
  const long bytes = (windows.size() + 1) * window_bytes;
  arena = static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (arena == MAP_FAILED)
    fail("the emulator needs %ld GiB of address space, but no memory; check `ulimit -v`", bytes >> 30);
  shared_file = memfd_create("shared", 0);
  if (ftruncate(shared_file, most_blocks * shared_capacity)) fail("cannot make shared memory");

  static char signal_stack[256 * 1024];
  const stack_t stack{.ss_sp = signal_stack, .ss_size = sizeof(signal_stack)};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGVTALRM}) sigaction(number, &action, nullptr);
}

void map_tensor(int number, const std::string& name, const std::string& file, long bytes, int itemsize) {
  const int opened = open(file.c_str(), O_RDWR);
  if (opened < 0) fail("cannot open the copy of %s", name.c_str());
  windows[number] = {name, Space::global, map(number, bytes, opened), bytes, 0, itemsize};
  close(opened);
}

void set_shared_bytes(long dynamic, long limit) {
  dynamic_bytes = shared_end = dynamic, shared_limit = limit;
  shared_memory = map_blocks(windows.size());
  for (Window& window : windows) {
    if (window.space == Space::shared) window.start = nullptr;  // They are laid out anew.
  }
}

// These follow the dynamic memory, in the order in which the first thread meets them.
void* static_shared(int site, const char* name, long bytes, int itemsize, int alignment) {
  if (!windows[first_site + site].start) {
    const long offset = (shared_end + alignment - 1) / alignment * alignment;
    shared_end = offset + bytes;
    map_shared(site, name, offset, bytes, itemsize);
  }
  return windows[first_site + site].start + own_rank * block_distance;
}

void* dynamic_shared(int site, const char* name, long offset, long bytes, int itemsize) {
  if (!windows[first_site + site].start)
    map_shared(site, name, offset, std::min(bytes, dynamic_bytes - offset), itemsize);
  return windows[first_site + site].start + own_rank * block_distance;
}

void* registers(int site, const char* name, long bytes, int itemsize) {
  Window& window = windows[first_site + site];
  if (!window.start) {
    const long stride = (bytes + 63) / 64 * 64;
    window = {name, Space::registers, map(first_site + site, most_threads * stride, -1), bytes, stride, itemsize};
  }
  char* own = window.start + window.stride * thread();
  forget_registers(window, own);
  return memset(own, poison, bytes);
}

void check(const void* address, long bytes, const char* verb) {
  if (const Window* window = window_of(address)) check_in(*window, address, bytes, verb);
}

void check(const void* address, long bytes, const char* verb, Space space) {
  const Window* window = window_of(address);
  if (!window || window->space != space) {
    const char* wanted = space == Space::shared ? "shared" : "global";
    fail("it %s %s, which is not in %s memory", verb, window ? window->name.c_str() : "an address", wanted);
  }
  check_in(*window, address, bytes, verb);
}

void count_read(const void* address, long bytes) {
  if (Window* window = window_of(address)) window->bytes_read += bytes;
}

long element_of(const void* address) {
  const Window& window = *window_of(address);
  const char* first = window.space == Space::shared ? in_block(0, address) : static_cast<const char*>(address);
  return (first - window.start) / window.itemsize;
}

std::string element_name(const void* address) {
  return text("%s[%ld]", window_of(address)->name.c_str(), element_of(address));
}

uint shared_address(const void* pointer) {
  check(pointer, 0, "describes", Space::shared);
  return shared_offset(pointer);
}

char* shared_at(uint address, long bytes) {
  if (address + bytes > shared_end)
    stop("out_of_bounds", "", "out of bounds: a descriptor reaches byte %u of %ld bytes of shared memory", address,
         shared_end);
  return shared_memory + own_rank * block_distance + address;
}

}  // namespace emu

[[gnu::flatten, gnu::noinline]] static void on_access(const void* address, long bytes, emu::Use use) {
  const char* verb = use == emu::Use::read ? "reads" : "writes";
  emu::check(address, bytes, verb);
  if (emu::cluster_size > 1 && emu::visit) emu::visit(address, verb);
  if (use == emu::Use::read) emu::count_read(address, bytes);
  if (emu::checking) emu::note(address, bytes, use), emu::note_banks(address, bytes, use);
}

#define HOOKS(prefix, bytes)                                                             \
  void prefix##read##bytes(void* address) { on_access(address, bytes, emu::Use::read); } \
  void prefix##write##bytes(void* address) { on_access(address, bytes, emu::Use::write); }
#define HOOKS_OF_EACH_SIZE(prefix) HOOKS(prefix, 1) HOOKS(prefix, 2) HOOKS(prefix, 4) HOOKS(prefix, 8) HOOKS(prefix, 16)

extern "C" {
HOOKS_OF_EACH_SIZE(__tsan_)
HOOKS_OF_EACH_SIZE(__tsan_unaligned_)
void __tsan_read_range(void* address, long bytes) { on_access(address, bytes, emu::Use::read); }
void __tsan_write_range(void* address, long bytes) { on_access(address, bytes, emu::Use::write); }
void* __tsan_memmove(void* to, void* from, long bytes) {
  __tsan_read_range(from, bytes), __tsan_write_range(to, bytes);
  return memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, void* from, long bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int value, long bytes) { return __tsan_write_range(to, bytes), memset(to, value, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
