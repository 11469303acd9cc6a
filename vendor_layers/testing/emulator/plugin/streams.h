// Streams, and which of their steps is known to come before which.
//
// A real device may be late with any step that nobody has waited for. So each stream, each event
// and the host has a clock: for every stream, the latest step that it is sure to come after. Waits
// move the clocks, and time does not. `memory.h` holds every access against them.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "plugin.h"

namespace emulator {

struct Moment {
  size_t stream;
  uint64_t step;
};

class Clock {
 public:
  bool Covers(Moment moment) const {
    return moment.stream < steps_.size() && steps_[moment.stream] >= moment.step;
  }
  Moment Tick(size_t stream);
  bool CatchUp(const Clock& other);  // Whether that moved it.

 private:
  std::vector<uint64_t> steps_;
};

// One kernel, copy or collective.
struct Step {
  std::string name;
  Moment moment;
  Clock clock;
  const void* communicator;  // Its steps run in the order of their calls, on whichever streams.
};

Step Launch(C_Stream stream, std::string name, const void* communicator = nullptr);

// From now on, `late` comes after all that `early` has been given so far.
void Follow(C_Stream late, C_Stream early);

// Returns once the work that precedes `step` has run, so that the calling thread can do its own.
void AwaitTurn(const Step& step);

// On a thread of its own, since it may wait for other ranks. Whoever waits for it gets its failure.
void RunInBackground(const Step& step, std::function<void()> work);

// The stream on which Paddle now puts its kernels.
C_Stream CurrentStream(int device);
int DeviceOf(C_Stream stream);

Clock HostClock();

// Runs `action` once the host has waited for `moment`.
void WhenHostKnows(Moment moment, std::function<void()> action);

}  // namespace emulator
