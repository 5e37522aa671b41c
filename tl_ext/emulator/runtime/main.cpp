// Reads a job from standard input, as job.py writes it, and runs its launches in order.
#include <sys/time.h>

#include <iostream>

#include "runtime.h"

namespace {

template <class T = long> T next() {
  T value;
  if (!(std::cin >> value)) emu::fail("the job is cut short");
  return value;
}

dim3 next_extents() { return {next<uint>(), next<uint>(), next<uint>()}; }

}  // namespace

int main() {
  warpSize = next();
  const itimerval patience{.it_value = {.tv_sec = next()}};
  const long shared_limit = next();
  const int sites = next();
  std::vector<void*> tensors(next());
  emu::reserve(tensors.size(), sites);
  setitimer(ITIMER_VIRTUAL, &patience, nullptr);
  for (size_t number = 0; number < tensors.size(); ++number) {
    const auto name = next<std::string>(), file = next<std::string>();
    const long bytes = next(), itemsize = next();
    tensors[number] = emu::map_tensor(number, name, file, bytes, itemsize);
  }
  for (int launches = next(); launches; --launches) {
    const int kernel = next();
    gridDim = next_extents(), blockDim = next_extents();
    emu::set_shared_bytes(next(), shared_limit);
    std::vector<uint64_t> values(next());
    std::vector<void*> arguments;
    for (uint64_t& value : values) {
      value = next<std::string>() == "tensor" ? reinterpret_cast<uint64_t>(tensors.at(next())) : next<uint64_t>();
      arguments.push_back(&value);
    }
    emu::launch(kernel, arguments.data());
  }
}
