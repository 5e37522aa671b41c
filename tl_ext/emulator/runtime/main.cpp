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

emu::TensorMap next_map(char* tensor) {
  emu::TensorMap map{tensor, emu::TensorMap::Dtype(next()), next<bool>(), next<int>(), next<int>()};
  for (int axis = 0; axis < map.rank; ++axis)
    map.axes[axis] = {next(), next(), next<int>(), next<int>(), next<int>(), next<int>()};
  return map;
}

// It lives as long as the process.
void* next_argument() {
  const std::string kind = next_word();
  if (kind == "bits") return new uint64_t(next<uint64_t>());
  char* tensor = emu::window_number(next()).start;
  if (kind == "tensor") return new char*(tensor);
  return new emu::TensorMap(next_map(tensor));
}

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
  const int tensors = next();
  emu::reserve(tensors, sites);
  setitimer(ITIMER_VIRTUAL, &patience, nullptr);
  for (int number = 0; number < tensors; ++number) {
    const auto name = next_word(), file = next_word();
    const long bytes = next(), itemsize = next();
    emu::map_tensor(number, name, file, bytes, itemsize);
    emu::window_number(number).is_new = next();
  }
  for (int launches = next(); launches; --launches) {
    const int kernel = next();
    gridDim = next_extents(), blockDim = next_extents(), emu::cluster_dims = next_extents();
    emu::cluster_size = emu::cluster_dims.x * emu::cluster_dims.y * emu::cluster_dims.z;
    emu::begin_launch(next());
    emu::set_shared_bytes(next(), shared_limit);
    const int count = next();
    void** arguments = new void*[count];
    for (int i = 0; i < count; ++i) arguments[i] = next_argument();
    emu::launch(kernel, arguments);
    emu::end_launch();
  }
  std::string reads;
  for (int number = 0; number < tensors; ++number) reads += emu::text("%ld\n", emu::window_number(number).bytes_read);
  emu::save("reads", reads);
  if (emu::checking) emu::save_findings(), emu::save_writes(tensors);
}
