// Reads a job from standard input, as job.py writes it, runs its launches in order, and lists the bytes that they
// read of each tensor.
#include <sys/time.h>

#include <fstream>
#include <iostream>

#include "checks.h"

namespace {

template <class T = long> T next() {
  T value;
  if (!(std::cin >> value)) emu::fail("the job is cut short");
  return value;
}

dim3 next_extents() { return {next<uint>(), next<uint>(), next<uint>()}; }

emu::TensorMap next_map(void* tensor) {
  emu::TensorMap map{static_cast<char*>(tensor), next<int>(), next<int>()};
  for (int axis = 0; axis < map.rank; ++axis) {
    map.extents[axis] = next(), map.strides[axis] = next(), map.box[axis] = next();
  }
  emu::validate(map);
  return map;
}

union Argument {
  uint64_t bits;
  void* pointer;
  emu::TensorMap map;
};

}  // namespace

int main() {
  emu::checking = next(), warpSize = next();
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
    emu::window_number(number).is_new = next();
  }
  for (int launches = next(); launches; --launches) {
    const int kernel = next();
    gridDim = next_extents(), blockDim = next_extents(), emu::cluster_dims = next_extents();
    emu::cluster_size = emu::cluster_dims.x * emu::cluster_dims.y * emu::cluster_dims.z;
    emu::begin_launch(next());
    emu::set_shared_bytes(next(), shared_limit);
    std::vector<Argument> values(next());
    std::vector<void*> arguments;
    for (Argument& value : values) {
      const auto kind = next<std::string>();
      if (kind == "bits") value.bits = next<uint64_t>();
      if (kind == "tensor") value.pointer = tensors.at(next());
      if (kind == "map") value.map = next_map(tensors.at(next()));
      arguments.push_back(&value);
    }
    emu::launch(kernel, arguments.data());
    emu::end_launch();
  }
  std::ofstream reads("reads");
  for (size_t number = 0; number < tensors.size(); ++number) reads << emu::window_number(number).bytes_read << "\n";
  if (emu::checking) emu::save_findings(), emu::save_writes(tensors.size());
}
