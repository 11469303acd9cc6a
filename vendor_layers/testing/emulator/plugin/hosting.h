// Makes a device kernel out of any CPU kernel, without knowing its signature at compile time.
#pragma once

#include <optional>

#include "staging.h"

namespace emulator {

// Nothing if the CPU kernel takes other things than dense tensors and plain attributes.
std::optional<phi::Kernel> Host(const Route& route, phi::Backend backend);

// Kernels for the host that Paddle's CPU build lacks, or has with another meaning.
const phi::Kernel* FindOwnKernel(const std::string& name, DataType type);

// A kernel for the host that calls the Python function of this name. The signature has a letter for
// each argument, as `python_kernels.py` explains.
phi::Kernel PythonKernel(const std::string& name, DataType type, const std::string& signature);

}  // namespace emulator
