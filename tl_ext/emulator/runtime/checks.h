// What the runtime adds when it checks a kernel. Otherwise these do nothing.
#pragma once
#include <memory>

#include "runtime.h"

namespace emu {

extern bool checking;

void* zero_pages(long bytes);
template <class T> T* zeros(long count) { return static_cast<T*>(zero_pages(count * sizeof(T))); }

// ---- order.cpp. An event is an actor's epoch, and a clock holds the latest epoch that is known of each actor.

// The threads come first. Then each block has one actor whose only event is the block's start, and its tensor core.
// Each warpgroup has one whose events are its wgmmas. Another's only event is the end of the kernel ahead.
inline int starter(int rank) { return cluster_size * block_stride + rank; }
inline int tensor_core(int rank) { return starter(cluster_size + rank); }
inline int wgmmas_of(int thread) { return tensor_core(cluster_size) + thread / 128; }
inline int predecessor() { return wgmmas_of(cluster_size * block_stride); }
inline int first_mbarrier() { return predecessor() + 1; }

struct Event {
  int actor;
  uint epoch;

  bool operator!=(const Event& other) const { return actor != other.actor || epoch != other.epoch; }
};

inline Event predecessor_end() { return {predecessor(), 1}; }

using Clock = std::vector<uint>;

void learn(Clock& clock, Event event);
void learn(Clock& clock, const Clock& other);

// What a thread knows at some time, and where it is.
struct Moment {
  std::shared_ptr<const Clock> clock;
  Event own;
  int line;

  bool follows(Event event) const;
};

const Moment& now();
const Moment& moment_of(int thread);
// The running thread knows of the event from here on.
void witness(Event event);
// What the running thread does from here on is another event than what it has done.
void next_epoch();

// Passes what some threads know on to others.
class Signal {
 public:
  void release(int by = thread());
  void release(Event event);
  // Those that acquire from here on get all that has been released.
  void open();
  void acquire() const;

 private:
  Clock released_;
  std::shared_ptr<const Clock> last_, opened_;
};

// Among the lanes, from thread `first` on, that have operands.
void share_clocks(int first, void* const* operands);
// Clusters are unordered, unless this one has read what another's atomic wrote.
bool follows_other_clusters();
void follow_other_clusters();
bool is_in_atomic();
// In an atomic whose value the kernel gets.
extern bool is_reading_flag;

// Names a thread's next access by the loops' turns, the line and its place there. Lanes that agree make it together.
uint64_t statement();
int line_of(int thread);

// ---- proxy.cpp

bool is_fenced(Event store, const Moment& asked);

// ---- dependent.cpp

void begin_launch(bool starts_early);
void end_launch();
// Whether a cluster of an earlier kernel may still be running. Cluster 0 stands for all before the program.
bool may_overlap(uint cluster, const Moment& moment);
bool has_acquired(int thread);

// ---- history.cpp

enum class Use { read, write };
// Threads and cp.async use the generic proxy. TMA and the tensor cores use the other.
enum class Proxy { generic, async };

// Clusters are counted from 1, over all launches. The second is the first of this launch.
extern uint cluster_number, first_cluster;

// By the running thread, now.
void note(const void* address, long bytes, Use use);
// An asynchronous write, which is under way between the two.
void note_start(const void* address, long bytes, Proxy proxy, bool is_cp_async = false);
void note_landing(const void* address, long bytes, Event done);
// A read by the async proxy, or any write, which was asked for earlier.
void note_late_read(const void* address, long bytes, const Moment& asked, Event done);
void note_late_write(const void* address, long bytes, const Moment& asked);
// Before the running thread goes on to another statement, or gives way.
void end_statement();
// For each tensor that is written and is no input, the line that wrote each element, or 0.
void save_writes(int tensors);

// ---- registers.cpp

void use_registers(Window& window, const void* address, long bytes, Use use);
// A wgmma has them from the first call to the second.
void lend_registers(const void* address, long bytes, bool are_read, bool are_written);
void return_registers(const void* address, long bytes, bool are_written);
void forget_registers(Window& window, const void* start);

// ---- banks.cpp

// The running lane's part in an access to shared memory.
void note_banks(const void* address, long bytes, Use use, bool is_matrix = false);
void save_patterns();

// ---- cp_async.cpp

// The running thread's copies land when the result is called, with the event that they end with.
std::function<void(Event)> take_copies();

// ---- mbarrier.cpp

// What ends with the barrier's current phase.
Event phase_of(const void* barrier);
Signal& signal_of(const void* barrier);
struct AsyncWrite {
  void* target;
  long bytes;
  Proxy proxy;
  long padding = 0;  // Those of the bytes that the barrier does not count.
};
// Poisons the target, until a thread needs the barrier to move on. Then `land` gets the event that the write ends with.
void write_async(const AsyncWrite& write, const void* barrier, std::function<void(Event)> land);
// The running thread must know that this barrier has been made.
void require_init_seen(const void* barrier);
// Releases the inits that the running thread knows of, and that a fence has followed.
void release_inits(Signal& signal);

// ---- cluster.cpp

// The ranks in a multicast's mask, or the running block's. `shared` is what they are to get.
std::vector<int> receivers(const void* shared, int mask);
// As `write_async`, to a target in any block, and with that block's `barrier`. The block must outlast the write.
// So must the sender, if `land` reads a `source` in its shared memory.
void send(const AsyncWrite& write, const void* barrier, const char* verb, std::function<void(Event)> land,
          const void* source = nullptr);

// ---- findings.cpp

// The first of its kind in a buffer gives the words. Python puts the element's name in the place of "{}".
void report(const char* kind, const std::string& buffer, std::initializer_list<long> indices, int thread, int line,
            Callback<std::string()> words);
void save_findings();
// At a finding that the kernel cannot go on from.
[[noreturn]] void stop_checking();
std::string thread_name(int thread, int line);

}  // namespace emu
