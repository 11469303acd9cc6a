// Calls from the plug-in to `runtime.py`, in the interpreter that loaded it.
#pragma once

#include <string>
#include <vector>

namespace emulator {

void StartPython();

// Returns the result if that is a string. An exception reaches the user's Python as it is.
std::string CallPython(const char* function, const std::vector<std::string>& arguments = {});

}  // namespace emulator
