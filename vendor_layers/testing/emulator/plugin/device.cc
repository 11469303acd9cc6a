// A Paddle custom device over host memory.
#include <cstdio>
#include <numeric>

#include "paddle/common/enforce.h"
#include "plugin.h"
#include "python.h"

namespace emulator {
namespace {

size_t device_count = 0;
thread_local int current_device = 0;

void AddDevices(C_DeviceInterface* table) {
  table->set_device = [](C_Device device) {
    if (device->id < 0 || static_cast<size_t>(device->id) >= device_count) return C_ERROR;
    current_device = device->id;
    return C_SUCCESS;
  };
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

}  // namespace

const std::string& DeviceType() {
  // Never freed, like all the plug-in's state: Paddle calls it while the process exits.
  static const auto* type = new std::string(std::getenv("VENDOR_LAYERS_EMULATED"));
  return *type;
}

// Paddle's bindings abort the process on any exception type but their own.
void Fail(const std::string& message) {
  PADDLE_THROW(common::errors::PreconditionNotMet("Emulated device: %s", message));
}

void Reject(const std::string& message) {
  PADDLE_THROW(common::errors::InvalidArgument("Emulated device: %s", message));
}

}  // namespace emulator

// CANN's own query, by which a program can tell Ascend's chips apart.
extern "C" const char* aclrtGetSocName() {
  static auto& name = *new std::string;
  try {
    name = emulator::CallPython("soc_name");
  } catch (const std::exception&) {  // None may pass through ctypes.
    name.clear();
  }
  return name.empty() ? nullptr : name.c_str();
}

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
  params->device_type = const_cast<char*>(DeviceType().c_str());
  params->sub_device_type = const_cast<char*>("emulated");
  AddDevices(params->interface);
  AddStreams(params->interface);
  AddMemory(params->interface);
  StartPython();
  AddCollectives(params->interface);
  RegisterKernels();
  RegisterOperators();
}
