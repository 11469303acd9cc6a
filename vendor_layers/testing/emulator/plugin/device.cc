// A Paddle custom device over host memory. Every operation finishes before it returns, so
// streams and events are empty handles.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "plugin.h"

namespace emulator {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kMaxPooledBytes = 16 << 20;

size_t device_count = 0;
thread_local int current_device = 0;

template <typename... Args>
C_Status Succeed(Args...) {
  return C_SUCCESS;
}

template <typename Handle>
C_Status CreateHandle(C_Device, Handle* handle) {
  static char placeholder;  // Paddle takes a null handle for one that was never created.
  *handle = reinterpret_cast<Handle>(&placeholder);
  return C_SUCCESS;
}

C_Status SetDevice(C_Device device) {
  if (device->id < 0 || static_cast<size_t>(device->id) >= device_count) return C_ERROR;
  current_device = device->id;
  return C_SUCCESS;
}

C_Status Allocate(C_Device, void** memory, size_t size) {
  return posix_memalign(memory, kAlignment, size) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status Free(C_Device, void* memory, size_t) {
  std::free(memory);
  return C_SUCCESS;
}

C_Status Copy(C_Device, void* to, const void* from, size_t size) {
  if (size != 0) std::memmove(to, from, size);
  return C_SUCCESS;
}

C_Status CopyOnStream(C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return Copy(device, to, from, size);
}

void AddDevices(C_DeviceInterface* table) {
  table->set_device = SetDevice;
  table->get_device = [](C_Device device) {
    device->id = current_device;
    return C_SUCCESS;
  };
  table->get_device_count = [](size_t* count) {
    *count = device_count;
    return C_SUCCESS;
  };
  table->get_device_list = [](size_t* devices) {
    std::iota(devices, devices + device_count, 0);
    return C_SUCCESS;
  };
}

void AddStreams(C_DeviceInterface* table) {
  table->create_stream = CreateHandle;
  table->destroy_stream = Succeed;
  table->query_stream = Succeed;
  table->create_event = CreateHandle;
  table->record_event = Succeed;
  table->destroy_event = Succeed;
  table->query_event = Succeed;
  table->synchronize_device = Succeed;
  table->synchronize_stream = Succeed;
  table->synchronize_event = Succeed;
  table->stream_wait_event = Succeed;
  table->stream_add_callback = [](C_Device device, C_Stream stream, C_Callback run, void* data) {
    C_Status status = C_SUCCESS;
    run(device, stream, data, &status);
    return status;
  };
}

void AddMemory(C_DeviceInterface* table) {
  table->device_memory_allocate = table->host_memory_allocate = Allocate;
  table->device_memory_deallocate = table->host_memory_deallocate = Free;
  table->memory_copy_h2d = table->memory_copy_d2h = table->memory_copy_d2d = Copy;
  table->async_memory_copy_h2d = table->async_memory_copy_d2h = CopyOnStream;
  table->async_memory_copy_d2d = CopyOnStream;
  table->memory_copy_p2p = [](C_Device device, C_Device, void* to, const void* from, size_t size) {
    return Copy(device, to, from, size);
  };
  table->device_memory_set = [](C_Device, void* memory, unsigned char value, size_t size) {
    std::memset(memory, value, size);
    return C_SUCCESS;
  };
  table->device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    *available = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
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

}  // namespace
}  // namespace emulator

void InitPlugin(CustomRuntimeParams* params) {
  using namespace emulator;
  const char* type = std::getenv("VENDOR_LAYERS_EMULATED");
  const char* count = std::getenv("VENDOR_LAYERS_EMULATED_COUNT");
  if (!type || !*type || !count || std::atoi(count) < 1) {
    std::fputs(
        "vendor_layers: CUSTOM_DEVICE_ROOT names the emulator, but VENDOR_LAYERS_EMULATED or "
        "VENDOR_LAYERS_EMULATED_COUNT is not valid. Use `vendor-layers run --emulate`.\n",
        stderr);
    return;  // Paddle skips a plug-in that leaves its version unset.
  }
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  device_count = std::atoi(count);
  params->device_type = const_cast<char*>(type);
  params->sub_device_type = const_cast<char*>("emulated");
  AddDevices(params->interface);
  AddStreams(params->interface);
  AddMemory(params->interface);
  AddCollectives(params->interface);
  RegisterKernels(type);
}
