// Which events are ordered, by vector clocks. Threads that have met share one, so most meetings are cheap.
#include <algorithm>

#include "checks.h"

namespace emu {
namespace {

PerThread<Moment> moments;
uint64_t statements[most_threads];
bool has_followed_clusters;
int atomic_depth;
Signal atomics;

const EachCluster order_of_each_cluster([] {
  if (!checking) return;
  for (int rank = 0; rank < cluster_size; ++rank) {
    const auto start = std::make_shared<Clock>(starter(rank) + 1);
    start->back() = 1;
    for (int number = rank * block_stride; rank_of(number) == rank; ++number) moments[number] = {start, {number, 1}, 0};
  }
  has_followed_clusters = false, atomics = {};
});

}  // namespace

bool checking, is_reading_flag;

void learn(Clock& clock, Event event) {
  if (event.actor >= int(clock.size())) clock.resize(event.actor + 1);
  clock[event.actor] = std::max(clock[event.actor], event.epoch);
}

void learn(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t actor = 0; actor < other.size(); ++actor) clock[actor] = std::max(clock[actor], other[actor]);
}

bool Moment::follows(Event event) const {
  if (event.actor == own.actor) return event.epoch <= own.epoch;
  return event.actor < int(clock->size()) && event.epoch <= (*clock)[event.actor];
}

const Moment& now() { return moments[thread()]; }

const Moment& moment_of(int thread) { return moments[thread]; }

void witness(Event event) {
  if (!checking) return;
  Clock clock = *now().clock;
  learn(clock, event);
  moments[thread()].clock = std::make_shared<Clock>(std::move(clock));
}

void next_epoch() { ++moments[thread()].own.epoch; }

void Signal::release(int by) {
  if (!checking) return;
  Moment& moment = moments[by];
  if (moment.clock != last_) learn(released_, *(last_ = moment.clock));
  learn(released_, moment.own);
  ++moment.own.epoch;
}

void Signal::release(Event event) {
  if (checking) learn(released_, event);
}

void Signal::open() {
  if (checking) opened_ = std::make_shared<Clock>(released_);
}

void Signal::acquire() const {
  if (!opened_) return;
  static std::shared_ptr<const Clock> had, got, both;  // The next lane most likely asks the same.
  auto& clock = moments[thread()].clock;
  if (clock != had || opened_ != got) {
    Clock merged = *(had = clock);
    learn(merged, *(got = opened_));
    both = merged == *got ? got : std::make_shared<Clock>(std::move(merged));
  }
  clock = both;
}

void share_clocks(int first, void* const* operands) {
  if (!checking) return;
  const auto shared = std::make_shared<Clock>();
  std::shared_ptr<const Clock> last;
  for (int lane = 0; lane < warpSize; ++lane) {
    if (!operands[lane]) continue;
    Moment& moment = moments[first + lane];
    if (moment.clock != last) learn(*shared, *(last = moment.clock));
    learn(*shared, moment.own);
    moment.clock = shared, ++moment.own.epoch;
  }
}

bool follows_other_clusters() { return has_followed_clusters; }

void follow_other_clusters() { has_followed_clusters = true; }

bool is_in_atomic() { return atomic_depth; }

Atomic::Atomic(bool gives_value) {
  ++atomic_depth, is_reading_flag = gives_value;
  if (gives_value) atomics.open(), atomics.acquire();
}

Atomic::~Atomic() { --atomic_depth, is_reading_flag = false, atomics.release(); }

void at(int line, uint64_t turn) {
  end_statement();
  moments[thread()].line = line, statements[thread()] = mixed(turn, line);
}

uint64_t statement() { return statements[thread()] = mixed(statements[thread()], 0); }

int line_of(int thread) { return moments[thread].line; }

}  // namespace emu
