// A fiber for each thread. A warp runs alone until it can go no further, so a missing barrier shows.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "checks.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
int warpSize;

namespace emu {

dim3 cluster_dims;
int cluster_size = 1, block_threads, block_stride = 1, own_rank;

namespace {

constexpr long stack_bytes = 256 * 1024, guard_bytes = 64 * 1024;

struct Fiber {
  enum { ready, waiting, gathering, paused, last, done } state;
  bool started;
  jmp_buf context;
  const Callback<bool()>* holds;
  const Callback<Awaited()>* what;
  const Gathering* meeting;
  void* operands;
};

struct Block {
  dim3 index;
  bool has_started;
  int threads_left;
};

Fiber fibers[most_threads];
Block blocks[most_blocks];
jmp_buf scheduler;
int running = -1;
int kernel_number;
long clusters_taken;
void* const* kernel_arguments;

const EachCluster *first_hook, **last_hook = &first_hook;

// ucontext makes each stack. The switches are _longjmp's, which need no system call.
void suspend(decltype(Fiber::state) state) {
  if (checking) end_statement();
  fibers[running].state = state;
  if (!_setjmp(fibers[running].context)) _longjmp(scheduler, 1);
}

void run_kernels() {
  for (;;) {
    enter(kernel_number, kernel_arguments);
    --blocks[own_rank].threads_left, fibers[running].state = Fiber::done;
    if (leave_cluster) leave_cluster();
    suspend(Fiber::done);
  }
}

void start_fiber() {
  auto* stack =
      static_cast<char*>(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (stack == MAP_FAILED) fail("there is no memory for its stack");
  mprotect(stack, guard_bytes, PROT_NONE);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = stack_bytes};
  makecontext(&context, run_kernels, 0);
  fibers[running].started = true;
  setcontext(&context);
}

void resume(int number) {
  running = number;
  const uint own = number - own_rank * block_stride;
  threadIdx = {own % blockDim.x, own / blockDim.x % blockDim.y, own / blockDim.x / blockDim.y};
  if (!_setjmp(scheduler)) {
    if (fibers[running].started) _longjmp(fibers[running].context, 1);
    start_fiber();
  }
  running = -1;
}

bool run_lanes(int first, int end) {
  bool ran = false;
  for (int number = first; number < end; ++number) {
    const Fiber& fiber = fibers[number];
    if (fiber.state == Fiber::ready || (fiber.state == Fiber::waiting && (*fiber.holds)())) resume(number), ran = true;
  }
  return ran;
}

// Runs the instruction that `leader` waits at, if all its lanes are there.
bool try_gathering(int first, int end, int leader) {
  const Gathering meeting = *fibers[leader].meeting;
  void* operands[64] = {};
  for (int lane = 0; lane < warpSize; ++lane) {
    const Fiber* fiber = first + lane < end ? &fibers[first + lane] : nullptr;
    const Gathering* other = fiber && fiber->state == Fiber::gathering ? fiber->meeting : nullptr;
    if (other && other->run == meeting.run && other->mask == meeting.mask) {
      if (meeting.mask != converged || other->site == meeting.site) operands[lane] = fiber->operands;
      else if (other->site < meeting.site) return false;  // The lanes that are behind go first.
    } else if (meeting.needs_whole_warp || (meeting.mask >> lane & 1 && fiber && fiber->state != Fiber::done)) {
      return false;
    }
  }
  running = leader;
  share_clocks(first, operands);
  meeting.run(operands);
  share_clocks(first, operands);  // The leader stands for all in what that has read.
  running = -1;
  for (int lane = 0; lane < warpSize; ++lane) {
    if (operands[lane]) fibers[first + lane].state = Fiber::ready;
  }
  return true;
}

bool run_gathering(int first, int end) {
  for (const bool is_converged : {false, true}) {  // Lanes in a branch first get the chance to join the others again.
    for (int number = first; number < end; ++number) {
      const Fiber& fiber = fibers[number];
      if (fiber.state == Fiber::gathering && (fiber.meeting->mask == converged) == is_converged &&
          try_gathering(first, end, number))
        return true;
    }
  }
  return false;
}

Awaited awaited_by(const Fiber& fiber) {
  if (fiber.state == Fiber::waiting) return (*fiber.what)();
  return {fiber.meeting->name, text("the rest of the warp at %s", fiber.meeting->name)};
}

[[noreturn]] void report_deadlock() {
  const auto doing = [](int number) -> std::string {
    if (fibers[number].state == Fiber::done) return "ended";
    return "waiting for " + awaited_by(fibers[number]).state + (checking ? text(", at line %d", line_of(number)) : "");
  };
  std::string list;
  for (int rank = 0; rank < cluster_size; ++rank) {
    const int base = rank * block_stride;
    for (int first = 0, last = 0; first < block_threads; first = ++last) {
      while (last + 1 < block_threads && doing(base + last + 1) == doing(base + first)) ++last;
      list += first == last ? text("\n  thread %d", first) : text("\n  threads %d to %d", first, last);
      list += of_block(rank) + ": " + doing(base + first);
    }
  }
  if (!checking) fail("deadlock in %s:%s", cluster_size > 1 ? "a cluster" : block_name(0).c_str(), list.c_str());
  std::string name;
  for (int number = 0; number < cluster_size * block_stride; ++number) {
    if (has_ended(number)) continue;
    if (name.empty()) name = awaited_by(fibers[number]).name;
    report("deadlock", name, {}, number, line_of(number), [&] { return "no thread can go on:" + list; });
  }
  stop_checking();
}

bool wake(decltype(Fiber::state) state) {
  bool woke = false;
  for (int number = 0; number < cluster_size * block_stride; ++number) {
    if (fibers[number].state == state) fibers[number].state = Fiber::ready, woke = true;
  }
  return woke;
}

// As far as it can go alone. Gives whether it moved.
bool run_block(int rank) {
  own_rank = rank, blockIdx = blocks[rank].index, blocks[rank].has_started = true;
  const int base = rank * block_stride;
  for (bool has_moved = false;; has_moved = true) {
    bool moved = false;
    for (int first = base; first < base + block_threads; first += warpSize) {
      const int end = std::min(first + warpSize, base + block_threads);
      while (run_lanes(first, end) || run_gathering(first, end)) moved = true;
    }
    if (!moved) return has_moved;
  }
}

void run_cluster(dim3 corner) {
  for (uint rank = 0; rank < cluster_size; ++rank) {
    const auto [x, y, z] = cluster_dims;
    blocks[rank] = {{corner.x + rank % x, corner.y + rank / x % y, corner.z + rank / x / y}, false, block_threads};
    for (int own = 0; own < block_stride; ++own)
      fibers[rank * block_stride + own].state = own < block_threads ? Fiber::ready : Fiber::done;
  }
  for (const EachCluster* hook = first_hook; hook; hook = hook->next) {
    if (hook->before) hook->before();
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < cluster_size; ++rank) moved |= run_block(rank);
    // A block that is alone has nothing more to try.
    moved = (moved && cluster_size > 1) || wake(Fiber::paused) || wake(Fiber::last);
  }
  for (int rank = 0; rank < cluster_size; ++rank) {
    if (!has_exited(rank)) report_deadlock();
  }
  for (const EachCluster* hook = first_hook; hook; hook = hook->next) {
    if (hook->after) hook->after();
  }
}

std::string format_text(const char* format, va_list arguments) {
  static char line[64 * 1024];  // Room for the deadlock of a whole cluster.
  vsnprintf(line, sizeof(line), format, arguments);
  return line;
}

}  // namespace

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string line = format_text(format, arguments);
  va_end(arguments);
  return line;
}

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fail_in(running, format_text(format, arguments));
}

void fail_in(int thread, const std::string& words) {
  if (thread >= 0) fprintf(stderr, "thread %d of %s: ", in_its_block(thread), block_name(rank_of(thread)).c_str());
  fprintf(stderr, "%s\n", words.c_str());
  fflush(stdout);
  _exit(1);
}

void stop(const char* kind, const std::string& buffer, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const std::string words = format_text(format, arguments);
  if (!checking) fail("%s", words.c_str());
  const int line = running < 0 ? 0 : line_of(running);
  report(kind, buffer, {}, running, line,
         [&] { return running < 0 ? words : thread_name(running, line) + " fails: " + words; });
  stop_checking();
}

void unsupported(const char* what) { fail("the emulator does not support %s", what); }

EachCluster::EachCluster(void (*before)(), void (*after)()) : before(before), after(after) {
  *last_hook = this, last_hook = &next;
}

int thread() { return running; }

bool has_started(int rank) { return blocks[rank].has_started; }

bool has_exited(int rank) { return !blocks[rank].threads_left; }

bool has_ended(int thread) { return fibers[thread].state == Fiber::done; }

std::string block_name(int rank) {
  const auto [x, y, z] = blocks[rank].index;
  return text("block (%u, %u, %u)", x, y, z);
}

std::string of_block(int rank) { return cluster_size > 1 ? " of " + block_name(rank) : ""; }

void launch(int kernel, void* const* arguments) {
  kernel_number = kernel, kernel_arguments = arguments, block_threads = blockDim.x * blockDim.y * blockDim.z;
  if (block_threads > most_block_threads)
    fail("a block may have %d threads, not %d", most_block_threads, block_threads);
  block_stride = (block_threads + 127) / 128 * 128;
  clusters_taken = 0;
  for (dim3 corner; take_cluster(corner);) run_cluster(corner);
}

bool take_cluster(dim3& corner) {
  const auto [x, y, z] = cluster_dims;
  const long across = gridDim.x / x, down = gridDim.y / y, number = clusters_taken;
  if (number == across * down * (gridDim.z / z)) return false;
  corner = {uint(number % across * x), uint(number / across % down * y), uint(number / across / down * z)};
  return ++clusters_taken;
}

void pause() { suspend(Fiber::paused); }

void go_last() { suspend(Fiber::last); }

void wait_until(Callback<bool()> holds, Callback<Awaited()> what) {
  fibers[running].holds = &holds, fibers[running].what = &what;
  suspend(Fiber::waiting);
}

void gather(const Gathering& gathering, void* operands) {
  fibers[running].meeting = &gathering, fibers[running].operands = operands;
  suspend(Fiber::gathering);
}

}  // namespace emu
