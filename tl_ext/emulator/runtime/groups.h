// Operations that are committed in groups, and happen when a wait needs their group.
#pragma once
#include <list>
#include <utility>

namespace emu {

template <class Operation> class Groups {
 public:
  // It stays where it is until it has finished.
  const Operation& add(Operation operation) { return waiting_.emplace_back(committed_, std::move(operation)).second; }
  void commit() { ++committed_; }
  bool empty() const { return waiting_.empty(); }

  // Whether there is an operation in any group but the newest `pending`.
  bool due(int pending) const { return !empty() && waiting_.front().first < committed_ - pending; }

  // -1 includes what is not committed.
  template <class Run> void finish(int pending, Run run) {
    for (; due(pending); waiting_.pop_front()) run(waiting_.front().second);
  }

 private:
  std::list<std::pair<long, Operation>> waiting_;
  long committed_ = 0;
};

}  // namespace emu
