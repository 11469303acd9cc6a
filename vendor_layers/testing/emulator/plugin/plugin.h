// What the parts of the plug-in offer to InitPlugin and to each other.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

#include "paddle/phi/backends/device_ext.h"

namespace emulator {

void AddCollectives(C_DeviceInterface* table);
void AddMemory(C_DeviceInterface* table);
void AddStreams(C_DeviceInterface* table);
void RegisterKernels();
void RegisterOperators();

// Such as "npu".
const std::string& DeviceType();

// Failures are exceptions. Paddle passes their text on to Python, which a C_Status cannot carry.
[[noreturn]] void Fail(const std::string& message);    // a RuntimeError there
[[noreturn]] void Reject(const std::string& message);  // a ValueError

}  // namespace emulator
