// Who last wrote and read each byte of shared memory and each element of a tensor.
#include <sys/mman.h>

#include "checks.h"

namespace emu {
namespace {

constexpr uint under_way = -1;

struct Record {
  uint cluster;  // 0 is no record.
  uint epoch;
  uint line : 18, window : 12, is_async : 1, is_cp_async : 1;
  ushort actor, thread : 14, is_atomic : 1, is_read_since : 1;

  Event event() const { return {actor, epoch}; }
};

// With more readers than these, a race against one of the others is missed.
struct Cell {
  Record write, reads[3];
};

// The bytes of an access, which lie in cells `first` to `end`.
struct Span {
  Window* window;  // Null for what a descriptor reaches.
  Cell* cells;
  long first, end;

  bool is_shared() const { return !window || window->space == Space::shared; }
};

// Threads may write the same bits in any order, so this waits until the statement has ended.
struct Doubt {
  const char* address;
  std::string before;
  std::function<void()> report;
};

std::vector<Doubt> doubts;

const EachCluster history_of_each_cluster([] { ++cluster_number; });

Span span_of(const void* address, long bytes) {
  static Cell* const of_shared = zeros<Cell>(most_blocks * shared_capacity);
  Window* window = window_of(address);
  if (!window || window->space == Space::shared) {
    const long first = owner_of(address) * shared_capacity + shared_offset(address);
    return {window, of_shared, first, first + bytes};
  }
  if (!window->history) window->history = zeros<Cell>(window->bytes / window->itemsize);
  const long offset = static_cast<const char*>(address) - window->start;
  return {window, static_cast<Cell*>(window->history), offset / window->itemsize,
          (offset + bytes - 1) / window->itemsize + 1};
}

bool is_current(const Span& span, const Record& record) {
  return record.cluster >= (span.is_shared() ? cluster_number : first_cluster);
}

bool is_before(const Span& span, const Record& record, const Moment& moment) {
  if (!is_current(span, record) || (record.is_atomic && is_in_atomic())) return true;
  return record.cluster == cluster_number ? moment.follows(record.event()) : follows_other_clusters();
}

Record record_of(const Span& span, const Moment& moment, Event event) {
  const uint window = span.window ? number_of(*span.window) : 0;
  return {cluster_number, event.epoch,         uint(moment.line),        window,        false,
          false,          ushort(event.actor), ushort(moment.own.actor), is_in_atomic()};
}

void report_at(const char* kind, const Span& span, long cell, const Moment& moment, Callback<std::string()> words) {
  const Record& write = span.cells[cell].write;
  const Window& window = span.window                       ? *span.window
                         : write.cluster == cluster_number ? window_number(write.window)
                                                           : shared_window_at(cell % shared_capacity);
  const long element = span.is_shared() ? (cell % shared_capacity - window.shared_offset) / window.itemsize : cell;
  report(kind, window.name, {element}, moment.own.actor, moment.line, [&] {
    std::string said = words();
    if (const int owner = cell / shared_capacity; span.is_shared() && owner != rank_of(moment.own.actor))
      said.insert(said.find("{}") + 2, of_block(owner));
    return thread_name(moment.own.actor, moment.line) + " " + said;
  });
}

void report_clash(const char* kind, const Span& span, long cell, const Moment& moment, const char* verb,
                  const Record& other, const char* other_verb, const char* end) {
  report_at(kind, span, cell, moment, [&] {
    const int rank = rank_of(other.thread);
    const std::string block = other.cluster < first_cluster       ? " of an earlier kernel"
                              : other.cluster != cluster_number   ? " of another block"
                              : rank == rank_of(moment.own.actor) ? ""
                                                                  : of_block(rank);
    std::string who = text("thread %d%s, at line %d,", in_its_block(other.thread), block.c_str(), other.line);
    if (span.window && other.window != number_of(*span.window) && span.is_shared() && *other_verb == 'w')
      who += " by way of " + window_number(other.window).name + ",";
    if (other.epoch == under_way)
      return text("%s {} while a copy that %s started is still writing it", verb, who.c_str());
    return text("%s {}, which %s %s%s", verb, who.c_str(), other_verb, end);
  });
}

void report_race(const Span& span, long cell, const Moment& moment, const char* verb, const Record& other,
                 const char* other_verb) {
  report_clash("race", span, cell, moment, verb, other, other_verb, ", with no barrier or wait between them");
}

// For the async proxy's access to a cell.
void require_fence(const Span& span, long index, const Moment& moment, const char* verb) {
  const Record& store = span.cells[index].write;
  if (!span.is_shared() || store.cluster != cluster_number || store.is_async || !moment.follows(store.event())) return;
  if (is_fenced(store.event(), moment)) return;
  report_clash(store.is_cp_async ? "unfenced_copy" : "missing_fence", span, index, moment, verb, store,
               store.is_cp_async ? "copies by cp.async" : "writes", ", with no T.fence_proxy_async() between");
}

// For any access to a tensor.
void require_wait(const Span& span, long index, const Moment& moment, Use use) {
  if (span.is_shared() || moment.follows(predecessor_end())) return;
  const Cell& cell = span.cells[index];
  const char* verb = use == Use::read ? "reads" : "writes";
  const auto clashes = [&](const Record& other, const char* other_verb) {
    if (!other.cluster || !may_overlap(other.cluster, moment)) return false;
    report_clash("missing_wait", span, index, moment, verb, other, other_verb, ", with no T.pdl_sync() between them");
    return true;
  };
  if (clashes(cell.write, "writes")) return;
  for (const Record& read : cell.reads) {
    if (use == Use::write && clashes(read, "reads")) return;
  }
  if (!may_overlap(0, moment)) return;
  report_at("early", span, index, moment, [&] {
    const char* harm = use == Use::write                ? "uses that memory"
                       : has_acquired(moment.own.actor) ? "writes it after letting this one start"
                                                        : "writes it";
    return text("%s {} before any T.pdl_sync(), which is wrong if the kernel ahead %s", verb, harm);
  });
}

void read_cell(const Span& span, long index, const Moment& moment, Event done) {
  require_wait(span, index, moment, Use::read);
  Cell& cell = span.cells[index];
  if (!is_before(span, cell.write, moment)) {
    report_race(span, index, moment, "reads", cell.write, "writes");
  } else if (span.is_shared() ? cell.write.cluster != cluster_number : !cell.write.cluster && span.window->is_new) {
    report_at("uninitialised", span, index, moment, [] { return "reads {}, which nothing has written"; });
  } else if (span.window && span.is_shared() && cell.write.window != number_of(*span.window)) {
    report_at("uninitialised", span, index, moment, [&] {
      return "reads {}, which still holds what was left there of " + window_number(cell.write.window).name;
    });
  }
  if (!span.is_shared() && !cell.write.cluster) span.window->is_input = true;
  if (is_reading_flag && cell.write.is_atomic && cell.write.cluster != cluster_number) follow_other_clusters();
  cell.write.is_read_since = true;
  // Better to lose a reader that this one follows, or else one of its own warp.
  Record* slot = nullptr;
  for (Record& old : cell.reads) {
    if (!is_current(span, old) ||
        (old.cluster == cluster_number && (old.actor == done.actor || moment.follows(old.event()))))
      slot = &old;
    if (slot) break;
  }
  for (Record& old : cell.reads) {
    if (!slot && old.cluster == cluster_number && old.actor / warpSize == done.actor / warpSize) slot = &old;
  }
  *(slot ? slot : &cell.reads[std::size(cell.reads) - 1]) = record_of(span, moment, done);
}

// `address` is that of the cell, if the write may turn out to change nothing.
void write_cell(const Span& span, long index, const Moment& moment, Event done, const char* address) {
  require_wait(span, index, moment, Use::write);
  Cell& cell = span.cells[index];
  const Record last = cell.write;
  const bool is_ordered = is_before(span, last, moment), is_plain = !last.is_atomic && !is_in_atomic();
  const bool is_anothers =
      is_current(span, last) && (last.cluster != cluster_number || last.thread != moment.own.actor);
  // In a tensor, only the threads of one statement in one block are taken to mean the same.
  const bool may_repeat = address && (span.is_shared() ? !is_ordered && last.epoch != under_way
                                                       : last.cluster == cluster_number && last.line == moment.line &&
                                                             rank_of(last.thread) == rank_of(moment.own.actor));
  const auto unless_same = [&](auto complain) {
    if (!may_repeat) return complain();
    doubts.push_back({address, std::string(address, span.is_shared() ? 1 : span.window->itemsize), complain});
  };
  if (!span.is_shared() && is_plain && is_anothers && !last.is_read_since) {
    unless_same([=] { report_clash("overwritten", span, index, moment, "writes", last, "writes", " too"); });
  } else if (!is_ordered) {
    unless_same([=] { report_race(span, index, moment, "writes", last, "writes"); });
  }
  for (Record& read : cell.reads) {
    if (!is_before(span, read, moment)) unless_same([=] { report_race(span, index, moment, "writes", read, "reads"); });
  }
  cell = {record_of(span, moment, done)};
}

}  // namespace

uint cluster_number, first_cluster;

void* zero_pages(long bytes) {
  void* pages = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail("there is no memory to check the kernel in");
  return pages;
}

void note(const void* address, long bytes, Use use) {
  Window* window = checking ? window_of(address) : nullptr;
  if (!window || !bytes) return;
  if (window->space == Space::registers) return use_registers(*window, address, bytes, use);
  const Span span = span_of(address, bytes);
  for (long index = span.first; index < span.end; ++index) {
    const char* own = span.is_shared() ? static_cast<const char*>(address) + index - span.first
                                       : window->start + index * window->itemsize;
    use == Use::read ? read_cell(span, index, now(), now().own) : write_cell(span, index, now(), now().own, own);
  }
}

void note_start(const void* address, long bytes, Proxy proxy, bool is_cp_async) {
  if (!checking) return;
  const Span span = span_of(address, bytes);
  for (long index = span.first; index < span.end; ++index) {
    Record& write = span.cells[index].write;
    // A store that has been read can no longer land on top of this one.
    if (proxy == Proxy::async && !write.is_read_since) require_fence(span, index, now(), "starts a TMA copy to");
    write_cell(span, index, now(), {thread(), under_way}, nullptr);
    write.is_async = proxy == Proxy::async, write.is_cp_async = is_cp_async;
  }
}

void note_landing(const void* address, long bytes, Event done) {
  if (!checking) return;
  const Span span = span_of(address, bytes);
  for (long index = span.first; index < span.end; ++index) {
    Record& write = span.cells[index].write;
    if (write.epoch == under_way) write.actor = done.actor, write.epoch = done.epoch;
  }
}

void note_late_read(const void* address, long bytes, const Moment& asked, Event done) {
  if (!checking) return;
  const Span span = span_of(address, bytes);
  for (long index = span.first; index < span.end; ++index)
    require_fence(span, index, asked, "has TMA or a tensor core read"), read_cell(span, index, asked, done);
}

void note_late_write(const void* address, long bytes, const Moment& asked) {
  if (!checking) return;
  const Span span = span_of(address, bytes);
  for (long index = span.first; index < span.end; ++index) write_cell(span, index, asked, now().own, nullptr);
}

void end_statement() {
  for (const Doubt& doubt : doubts) {
    if (memcmp(doubt.address, doubt.before.data(), doubt.before.size())) doubt.report();
  }
  doubts.clear();
}

void save_writes(int tensors) {
  for (int number = 0; number < tensors; ++number) {
    const Window& window = window_number(number);
    if (window.is_input || !window.history) continue;
    std::vector<uint> lines(window.bytes / window.itemsize);
    for (size_t i = 0; i < lines.size(); ++i) lines[i] = static_cast<Cell*>(window.history)[i].write.line;
    save(text("%d.lines", number), {reinterpret_cast<char*>(lines.data()), lines.size() * sizeof(uint)});
  }
}

}  // namespace emu
