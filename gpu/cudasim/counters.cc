// The counters, which tests read in this process or from a file.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace {

cudasim_counters& make_counters() {
  const char* path = std::getenv("CUDASIM_COUNTERS");
  if (!path) return *new cudasim_counters{};
  int file = open(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  void* memory = MAP_FAILED;
  if (file >= 0 && ftruncate(file, sizeof(cudasim_counters)) == 0) {
    memory = mmap(nullptr, sizeof(cudasim_counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (memory == MAP_FAILED) {
    std::perror("cudasim: CUDASIM_COUNTERS");
    _exit(70);
  }
  close(file);
  return *static_cast<cudasim_counters*>(memory);
}

}  // namespace

cudasim_counters& sim::counters = make_counters();

cudasim_counters cudasim_count() {
  std::lock_guard guard(sim::lock);
  return sim::counters;
}
