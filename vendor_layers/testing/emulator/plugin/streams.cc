#include "streams.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <list>
#include <thread>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"

struct C_Stream_st {
  size_t id;
  int device;
  emulator::Clock clock;
  int polls = 0;
};

struct C_Event_st {
  emulator::Clock clock;
  bool is_awaited = false;
  int polls = 0;
};

namespace emulator {
namespace {

constexpr size_t kMostInBackground = 256;  // A real queue is finite too.
constexpr int kUnansweredPolls = 8;        // So that one lucky look is never enough.

using Lock = std::unique_lock<std::mutex>;

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<C_Stream> streams;
  std::list<Step> running;  // In the order of their launches.
  std::list<std::pair<Moment, std::exception_ptr>> failures;
  std::list<std::pair<Moment, std::function<void()>>> late_actions;
  Clock host;
  uint64_t host_waits = 0;
};
State& state = *new State;
thread_local bool user_is_polling = false;

bool Precedes(const Step& earlier, const Step& step) {
  return step.clock.Covers(earlier.moment) ||
         (step.communicator && earlier.communicator == step.communicator);
}

bool MayBegin(const Step& step) {
  for (const Step& earlier : state.running) {
    if (&earlier == &step) break;
    if (Precedes(earlier, step)) return false;
  }
  return true;
}

// No deadline is needed here: all work in the background has its own.
void Await(Lock& lock, const Step& step) {
  state.progress.wait(lock, [&] { return MayBegin(step); });
  std::exception_ptr first;
  state.failures.remove_if([&](const auto& failure) {
    if (!first && step.clock.Covers(failure.first)) first = failure.second;
    return step.clock.Covers(failure.first);
  });
  if (first) std::rethrow_exception(first);
}

Step After(const Clock& clock) { return {"", {}, clock, nullptr}; }

bool TellHost(const Clock& clock) {
  const bool is_news = state.host.CatchUp(clock);
  state.late_actions.remove_if([](const auto& late) {
    if (state.host.Covers(late.first)) late.second();
    return state.host.Covers(late.first);
  });
  return is_news;
}

C_Status HostWaits(Lock& lock, Clock clock) {
  Await(lock, After(clock));
  state.host_waits += TellHost(clock);
  return C_SUCCESS;
}

// Polling is a way to wait, if the user does it. Paddle's allocator polls too, and gets no news.
template <typename Handle>
C_Status Poll(Handle handle, bool is_awaited) {
  Lock lock(state.mutex);
  const bool is_known = is_awaited || !Clock(state.host).CatchUp(handle->clock);
  const bool may_tell = is_known || (user_is_polling && ++handle->polls > kUnansweredPolls);
  if (!may_tell || !MayBegin(After(handle->clock))) return C_FAILED;
  if (user_is_polling) {
    handle->polls = 0;
    Await(lock, After(handle->clock));
    TellHost(handle->clock);
  }
  return C_SUCCESS;
}

C_Stream OrCurrent(C_Device device, C_Stream stream) {
  return stream ? stream : CurrentStream(device->id);
}

void AddEvents(C_DeviceInterface* table) {
  table->create_event = [](C_Device, C_Event* event) {
    *event = new C_Event_st;
    return C_SUCCESS;
  };
  table->destroy_event = [](C_Device, C_Event event) {
    delete event;
    return C_SUCCESS;
  };
  table->record_event = [](C_Device device, C_Stream stream, C_Event event) {
    stream = OrCurrent(device, stream);
    const Lock lock(state.mutex);
    *event = {stream->clock};
    return C_SUCCESS;
  };
  table->query_event = [](C_Device, C_Event event) { return Poll(event, event->is_awaited); };
  table->synchronize_event = [](C_Device, C_Event event) {
    Lock lock(state.mutex);
    return HostWaits(lock, event->clock);
  };
  table->stream_wait_event = [](C_Device device, C_Stream stream, C_Event event) {
    const bool is_current = OrCurrent(device, stream) == CurrentStream(device->id);
    stream = OrCurrent(device, stream);
    Lock lock(state.mutex);
    stream->clock.CatchUp(event->clock);
    if (is_current) {  // At once, so that a failure is raised by the call that waits for it.
      Await(lock, After(event->clock));
      event->is_awaited = true;
    }
    return C_SUCCESS;
  };
}

}  // namespace

Moment Clock::Tick(size_t stream) {
  steps_.resize(std::max(steps_.size(), stream + 1));
  return {stream, ++steps_[stream]};
}

bool Clock::CatchUp(const Clock& other) {
  steps_.resize(std::max(steps_.size(), other.steps_.size()));
  bool moved = false;
  for (size_t i = 0; i < other.steps_.size(); ++i) {
    moved |= other.steps_[i] > steps_[i];
    steps_[i] = std::max(steps_[i], other.steps_[i]);
  }
  return moved;
}

Step Launch(C_Stream stream, std::string name, const void* communicator) {
  const Lock lock(state.mutex);
  stream->clock.CatchUp(state.host);
  const Moment moment = stream->clock.Tick(stream->id);
  return {std::move(name), moment, stream->clock, communicator};
}

void Follow(C_Stream late, C_Stream early) {
  const Lock lock(state.mutex);
  late->clock.CatchUp(early->clock);
}

void AwaitTurn(const Step& step) {
  Lock lock(state.mutex);
  Await(lock, step);
}

void RunInBackground(const Step& step, std::function<void()> work) {
  Lock lock(state.mutex);
  state.progress.wait(lock, [] { return state.running.size() < kMostInBackground; });
  const auto own = state.running.insert(state.running.end(), step);
  std::thread([own, work = std::move(work)]() mutable {
    Lock lock(state.mutex);
    state.progress.wait(lock, [&] { return MayBegin(*own); });
    lock.unlock();
    std::exception_ptr failure;
    try {
      work();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    work = nullptr;
    lock.lock();
    if (failure) state.failures.emplace_back(own->moment, failure);
    state.running.erase(own);
    state.progress.notify_all();
  }).detach();
}

C_Stream CurrentStream(int device) {
  const auto* context = phi::DeviceContextPool::Instance().Get(phi::CustomPlace(DeviceType(), device));
  return static_cast<C_Stream>(static_cast<const phi::CustomContext*>(context)->stream());
}

int DeviceOf(C_Stream stream) { return stream->device; }

Clock HostClock() {
  const Lock lock(state.mutex);
  return state.host;
}

void WhenHostKnows(Moment moment, std::function<void()> action) {
  const Lock lock(state.mutex);
  state.late_actions.emplace_back(moment, std::move(action));
}

void AddStreams(C_DeviceInterface* table) {
  AddEvents(table);
  table->create_stream = [](C_Device device, C_Stream* stream) {
    const Lock lock(state.mutex);
    *stream = state.streams.emplace_back(new C_Stream_st{state.streams.size(), device->id});
    return C_SUCCESS;
  };
  // It stays, since a wait for the whole device still covers its work.
  table->destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  table->query_stream = [](C_Device device, C_Stream stream) {
    return Poll(OrCurrent(device, stream), /*is_awaited=*/false);
  };
  table->synchronize_stream = [](C_Device device, C_Stream stream) {
    stream = OrCurrent(device, stream);
    Lock lock(state.mutex);
    return HostWaits(lock, stream->clock);
  };
  table->synchronize_device = [](C_Device device) {
    Lock lock(state.mutex);
    Clock all;
    for (C_Stream stream : state.streams) {
      if (stream->device == device->id) all.CatchUp(stream->clock);
    }
    return HostWaits(lock, all);
  };
  table->stream_add_callback = [](C_Device device, C_Stream stream, C_Callback run, void* data) {
    AwaitTurn(Launch(OrCurrent(device, stream), "a callback"));
    C_Status status = C_SUCCESS;
    run(device, stream, data, &status);
    return status;
  };
}

// For `runtime.py`.
extern "C" void emulator_set_polling(bool is_polling) { user_is_polling = is_polling; }
extern "C" uint64_t emulator_host_waits() { return state.host_waits; }

}  // namespace emulator
