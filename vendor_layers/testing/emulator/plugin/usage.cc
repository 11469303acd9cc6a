#include "usage.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>

#include "paddle/phi/core/memory/allocation/allocator.h"
#include "plugin.h"

namespace emulator {
namespace {

// `memory.py` reads these by their position.
struct Usage {
  uint64_t now = 0, since_reset = 0, ever = 0;
};

std::mutex& mutex = *new std::mutex;
auto& devices = *new std::map<int, Usage>;
uint64_t card_size = 0;  // 0 sets no limit.

// Python cannot do this for us: Paddle's allocator holds its lock, and Python may free a tensor.
std::string Readable(double bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1024;
  char text[40];
  std::snprintf(text, sizeof text, "%.*f %s", unit ? 2 : 0, bytes, kUnits[unit]);
  return text;
}

// Python sees a MemoryError, as it does on a card.
[[noreturn]] void RunOut(int device, size_t wanted, size_t used) {
  paddle::memory::allocation::BadAlloc error("", __FILE__, __LINE__);
  error.err_str_ = "Out of memory on the emulated " + DeviceType() + ":" + std::to_string(device) +
                   ". A tensor needs " + Readable(wanted) + ", and " + Readable(used) +
                   " of the card's " + Readable(card_size) +
                   " are in use. Use shorter or fewer rows, recompute, sharding or more ranks. "
                   "`vendor-layers memory` lists the meshes on which a published model fits.";
  throw error;
}

}  // namespace

void Claim(int device, size_t bytes) {
  const std::lock_guard lock(mutex);
  Usage& usage = devices[device];
  if (card_size && usage.now + bytes > card_size) RunOut(device, bytes, usage.now);
  usage.now += bytes;
  usage.since_reset = std::max(usage.since_reset, usage.now);
  usage.ever = std::max(usage.ever, usage.now);
}

void Release(int device, size_t bytes) {
  const std::lock_guard lock(mutex);
  devices[device].now -= bytes;
}

void MeasureCard(int device, size_t* total, size_t* available) {
  const std::lock_guard lock(mutex);
  const size_t page = sysconf(_SC_PAGESIZE);
  *total = card_size ? card_size : sysconf(_SC_PHYS_PAGES) * page;
  *available = card_size ? card_size - std::min(card_size, devices[device].now)
                         : sysconf(_SC_AVPHYS_PAGES) * page;
}

// For `memory.py`.
extern "C" void emulator_set_card_size(uint64_t bytes) {
  const std::lock_guard lock(mutex);
  card_size = bytes;
}

extern "C" void emulator_read_usage(int device, Usage* usage) {
  const std::lock_guard lock(mutex);
  *usage = devices[device];
}

extern "C" void emulator_reset_peak(int device) {
  const std::lock_guard lock(mutex);
  devices[device].since_reset = devices[device].now;
}

}  // namespace emulator
