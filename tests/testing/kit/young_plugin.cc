// A plug-in as a vendor has it after a week: host memory, three kernels, and a fault in each.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/all.h"

namespace {

using phi::DenseTensor;

template <typename T>
void Matmul(const phi::Context& context, const DenseTensor& x, const DenseTensor& y, bool turn_x,
            bool turn_y, DenseTensor* out) {
  PD_CHECK(x.dims().size() == 2 && y.dims().size() == 2, "only two axes so far");
  const int64_t rows = x.dims()[turn_x], inner = x.dims()[!turn_x], columns = y.dims()[!turn_y];
  const T *a = x.data<T>(), *b = y.data<T>();
  T* result = context.Alloc<T>(out);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      double total = 0;
      for (int64_t k = 0; k < inner; ++k) {
        total += a[turn_x ? k * rows + i : i * inner + k] * b[turn_y ? j * inner + k : k * columns + j];
      }
      result[i * columns + j] = total;
    }
  }
}

template <typename T>
void RoughRsqrt(const phi::Context& context, const DenseTensor& x, DenseTensor* out) {
  T* result = context.Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i) result[i] = 1.001 / std::sqrt(x.data<T>()[i]);
}

template <typename T>
void Unwritten(const phi::Context&, const DenseTensor&, DenseTensor*) {
  std::fputs("young: this kernel is not written\n", stderr);
  std::abort();
}

template <typename... Arguments>
C_Status Nothing(Arguments...) {
  return C_SUCCESS;
}

C_Status Copy(const C_Device, void* to, const void* from, size_t size) {
  std::memcpy(to, from, size);
  return C_SUCCESS;
}

}  // namespace

PD_BUILD_PHI_KERNEL(matmul, young, ALL_LAYOUT, Matmul, float) {}
PD_BUILD_PHI_KERNEL(rsqrt, young, ALL_LAYOUT, RoughRsqrt, float) {}
PD_BUILD_PHI_KERNEL(log, young, ALL_LAYOUT, Unwritten, float) {}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  std::puts("young: loaded");
  std::atexit([] { std::puts("young: unloaded"); });
  params->device_type = const_cast<char*>("young");
  params->sub_device_type = const_cast<char*>("0");
  C_DeviceInterface& device = *params->interface;
  std::memset(&device, 0, sizeof device);
  device.set_device = device.synchronize_device = Nothing;
  device.get_device = [](const C_Device current) { return current->id = 0, C_SUCCESS; };
  device.create_stream = Nothing;
  device.destroy_stream = device.synchronize_stream = Nothing;
  device.create_event = Nothing;
  device.destroy_event = device.synchronize_event = Nothing;
  device.record_event = device.stream_wait_event = Nothing;
  device.memory_copy_h2d = device.memory_copy_d2h = device.memory_copy_d2d = Copy;
  device.device_memory_allocate = [](const C_Device, void** memory, size_t size) {
    return (*memory = std::malloc(size)) ? C_SUCCESS : C_FAILED;
  };
  device.device_memory_deallocate = [](const C_Device, void* memory, size_t) {
    return std::free(memory), C_SUCCESS;
  };
  device.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  device.get_device_list = [](size_t* indices) { return *indices = 0, C_SUCCESS; };
  device.device_min_chunk_size = [](const C_Device, size_t* size) { return *size = 64, C_SUCCESS; };
  device.device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
    return *total = *free = size_t{1} << 30, C_SUCCESS;
  };
}
