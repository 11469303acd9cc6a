#pragma once

namespace emulator {

// Sends the calls that Paddle's libraries make to `symbol` to `replacement`, as LD_PRELOAD would.
// The plug-in's own calls still reach the original.
void Redirect(const char* symbol, void* replacement);

}  // namespace emulator
