// What the parts of the plug-in offer to InitPlugin.
#pragma once

#include <cstdint>
#include <string>

#include "paddle/phi/backends/device_ext.h"

namespace emulator {

void AddCollectives(C_DeviceInterface* table);
void RegisterKernels(const std::string& device_type);

}  // namespace emulator
