// Reads a job from standard input, as job.py writes it, runs its launches in order, and lists the bytes that they
// read of each tensor.
#include <sys/time.h>

#include <cstdio>

#include "checks.h"

namespace {

std::string next_word() {
  std::string word;
  for (int letter; (letter = getchar()) != ' ' && letter != EOF;) word += letter;
  if (word.empty()) emu::fail("the job is cut short");
  return word;
}

template <class T = long> T next() { return strtoull(next_word().c_str(), nullptr, 10); }

dim3 next_extents() { return {next<uint>(), next<uint>(), next<uint>()}; }

emu::TensorMap next_map(void* tensor) {
  emu::TensorMap map{static_cast<char*>(tensor), emu::TensorMap::Dtype(next()), next<bool>(), next<int>(), next<int>()};
  for (int axis = 0; axis < map.rank; ++axis)
    map.axes[axis] = {next(), next(), next<int>(), next<int>(), next<int>(), next<int>()};
  return map;
}

union Argument {
  uint64_t bits;
  void* pointer;
  emu::TensorMap map;
};

}  // namespace

void emu::save(const std::string& file, const std::string& bytes) {
  FILE* opened = fopen(file.c_str(), "w");
  if (!opened || fwrite(bytes.data(), 1, bytes.size(), opened) != bytes.size() || fclose(opened))
    fail("the emulation cannot write its %s: %s", file.c_str(), strerror(errno));
}

int main() {
  emu::checking = next(), warpSize = next();
  const itimerval patience{.it_value = {.tv_sec = next()}};
  const long shared_limit = next();
  const int sites = next();
  std::vector<void*> tensors(next());
  emu::reserve(tensors.size(), sites);
  setitimer(ITIMER_VIRTUAL, &patience, nullptr);
  for (size_t number = 0; number < tensors.size(); ++number) {
    const auto name = next_word(), file = next_word();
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
      const auto kind = next_word();
      if (kind == "bits") value.bits = next<uint64_t>();
      if (kind == "tensor") value.pointer = tensors.at(next());
      if (kind == "map") value.map = next_map(tensors.at(next()));
      arguments.push_back(&value);
    }
    emu::launch(kernel, arguments.data());
    emu::end_launch();
  }
  std::string reads;
  for (size_t number = 0; number < tensors.size(); ++number)
    reads += emu::text("%ld\n", emu::window_number(number).bytes_read);
  emu::save("reads", reads);
  if (emu::checking) emu::save_findings(), emu::save_writes(tensors.size());
}
