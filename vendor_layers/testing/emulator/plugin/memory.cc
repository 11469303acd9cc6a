#include "memory.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>

#include "redirect.h"
#include "usage.h"

namespace emulator {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxPooledBytes = 16 << 20;
constexpr unsigned char kPoison = 0xFF;

struct Access {
  const char *begin, *end;
  Use use;
  Moment moment;
  std::string name;
};

// One tensor's memory: under FLAGS_free_idle_chunk, Paddle's allocator reuses none.
struct Block {
  char* data;
  size_t bytes;
  std::vector<Access> accesses;
  ~Block() { std::free(data); }
};

std::mutex& mutex = *new std::mutex;
auto& blocks = *new std::map<const char*, std::shared_ptr<Block>, std::greater<>>;

std::shared_ptr<Block> BlockAt(const char* address) {
  const auto found = blocks.lower_bound(address);
  const bool holds = found != blocks.end() && address < found->first + found->second->bytes;
  return holds ? found->second : nullptr;
}

void RequireOrder(const Block& block, const Access& access, const Clock& clock) {
  for (const Access& earlier : block.accesses) {
    const bool overlap = earlier.begin < access.end && access.begin < earlier.end;
    if (!overlap || (earlier.use == kRead && access.use == kRead)) continue;
    if (clock.Covers(earlier.moment)) continue;
    Fail("a wait is missing: " + access.name + (access.use == kRead ? " reads" : " writes") +
         " a tensor that " + earlier.name + ", on another stream, may still be " +
         (earlier.use == kRead ? "reading" : "writing") +
         ". First call wait() on its task, or wait for its stream or event.");
  }
}

void TouchFromHost(Use use, const void* data, size_t bytes) {
  const auto* begin = static_cast<const char*>(data);
  const Clock clock = HostClock();
  const std::lock_guard lock(mutex);
  if (const auto block = BlockAt(begin)) {
    RequireOrder(*block, {begin, begin + bytes, use, {}, "the host"}, clock);
  }
}

C_Status Allocate(C_Device device, void** memory, size_t size) {
  Claim(device->id, size);
  if (posix_memalign(memory, kAlignment, size) != 0) {
    Release(device->id, size);
    return C_FAILED;
  }
  Poison(*memory, size);
  const std::lock_guard lock(mutex);
  blocks[static_cast<char*>(*memory)].reset(new Block{static_cast<char*>(*memory), size});
  return C_SUCCESS;
}

C_Status Free(C_Device device, void* memory, size_t size) {
  Release(device->id, size);
  const std::lock_guard lock(mutex);
  blocks.erase(static_cast<char*>(memory));
  return C_SUCCESS;
}

C_Status Copy(C_Device, void* to, const void* from, size_t size) {
  TouchFromHost(kRead, from, size);
  TouchFromHost(kWrite, to, size);
  if (size != 0) std::memmove(to, from, size);
  return C_SUCCESS;
}

Step BeginCopy(C_Stream stream, void* to, const void* from, size_t size) {
  const Step step = Launch(stream, "a copy");
  Touch(step, kRead, from, size);
  Touch(step, kWrite, to, size);
  AwaitTurn(step);
  return step;
}

struct LateCopy {
  char* to;
  std::string values;
  Moment moment;
};

// Copies that the host has not waited for, by their number.
std::mutex& late_mutex = *new std::mutex;
auto& late_copies = *new std::map<size_t, LateCopy>;
std::atomic<bool> has_late_copies = false;

C_Status CopyOnStream(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  const Step step = BeginCopy(stream, to, from, size);
  if (size != 0) std::memmove(to, from, size);
  if (!has_late_copies) return C_SUCCESS;
  // A stream sees its own earlier copies to the host, although the host does not yet.
  const std::lock_guard lock(late_mutex);
  const auto* source = static_cast<const char*>(from);
  for (const auto& [number, late] : late_copies) {
    const char* begin = std::max<const char*>(source, late.to);
    const char* end = std::min<const char*>(source + size, late.to + late.values.size());
    if (begin < end && step.clock.Covers(late.moment)) {
      late.values.copy(static_cast<char*>(to) + (begin - source), end - begin, begin - late.to);
    }
  }
  return C_SUCCESS;
}

// The host's reads cannot be checked, so the values arrive only when it waits for them.
C_Status CopyToHostLate(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  static std::atomic<size_t> copies = 0;
  const Step step = BeginCopy(stream, to, from, size);
  if (size == 0) return C_SUCCESS;
  const size_t number = copies++;
  {
    const std::lock_guard lock(late_mutex);
    late_copies[number] = {static_cast<char*>(to), {static_cast<const char*>(from), size},
                           step.moment};
    has_late_copies = true;
  }
  Poison(to, size);
  WhenHostKnows(step.moment, [number] {
    const std::lock_guard lock(late_mutex);
    if (auto copy = late_copies.extract(number)) {
      const LateCopy& late = copy.mapped();
      late.values.copy(late.to, late.values.size());
    }
    has_late_copies = !late_copies.empty();
  });
  return C_SUCCESS;
}

// Paddle's `free`. A host tensor may go before the copy into it has arrived.
void FreeOnHost(void* memory) {
  if (has_late_copies && memory) {
    const char *begin = static_cast<char*>(memory), *end = begin + malloc_usable_size(memory);
    const std::lock_guard lock(late_mutex);
    for (auto copy = late_copies.begin(); copy != late_copies.end();) {
      const bool is_inside = begin <= copy->second.to && copy->second.to < end;
      copy = is_inside ? late_copies.erase(copy) : std::next(copy);
    }
  }
  std::free(memory);
}

}  // namespace

std::shared_ptr<const void> Touch(const Step& step, Use use, const void* data, size_t bytes) {
  const auto* begin = static_cast<const char*>(data);
  const std::lock_guard lock(mutex);
  const auto block = BlockAt(begin);
  if (!block || bytes == 0) return nullptr;
  const Access access{begin, begin + bytes, use, step.moment, step.name};
  RequireOrder(*block, access, step.clock);
  // Whatever conflicts with these would conflict with this one too.
  const auto is_outdated = [&](const Access& earlier) {
    return access.begin <= earlier.begin && earlier.end <= access.end &&
           (use == kWrite || earlier.use == kRead) && step.clock.Covers(earlier.moment);
  };
  auto& accesses = block->accesses;
  accesses.erase(std::remove_if(accesses.begin(), accesses.end(), is_outdated), accesses.end());
  accesses.push_back(access);
  return block;
}

void Poison(void* data, size_t bytes) { std::memset(data, kPoison, bytes); }

void AddMemory(C_DeviceInterface* table) {
  Redirect("free", reinterpret_cast<void*>(&FreeOnHost));
  table->device_memory_allocate = Allocate;
  table->device_memory_deallocate = Free;
  table->host_memory_allocate = [](C_Device, void** memory, size_t size) {
    return posix_memalign(memory, kAlignment, size) == 0 ? C_SUCCESS : C_FAILED;
  };
  table->host_memory_deallocate = [](C_Device, void* memory, size_t) {
    FreeOnHost(memory);
    return C_SUCCESS;
  };
  table->memory_copy_h2d = table->memory_copy_d2h = table->memory_copy_d2d = Copy;
  table->async_memory_copy_h2d = table->async_memory_copy_d2d = CopyOnStream;
  table->async_memory_copy_d2h = CopyToHostLate;
  table->memory_copy_p2p = [](C_Device device, C_Device, void* to, const void* from, size_t size) {
    return Copy(device, to, from, size);
  };
  table->device_memory_set = [](C_Device, void* memory, unsigned char value, size_t size) {
    TouchFromHost(kWrite, memory, size);
    std::memset(memory, value, size);
    return C_SUCCESS;
  };
  table->device_memory_stats = [](C_Device device, size_t* total, size_t* available) {
    MeasureCard(device->id, total, available);
    return C_SUCCESS;
  };
  table->device_min_chunk_size = [](C_Device, size_t* size) {
    *size = kAlignment;
    return C_SUCCESS;
  };
  // By default each rank's pool would claim most of the machine's memory.
  table->device_max_chunk_size = table->device_init_alloc_size = table->device_realloc_size =
      [](C_Device, size_t* size) {
        *size = kMaxPooledBytes;
        return C_SUCCESS;
      };
}

}  // namespace emulator
