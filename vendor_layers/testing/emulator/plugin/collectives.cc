// Paddle's XCCL callbacks. Every rank sends its part straight to each rank that needs it, and
// reductions add in rank order, so all ranks get the same bits on every run.
//
// As in the vendors' plug-ins there is no all-to-all, for which Paddle substitutes sends and
// receives. The start and end of a batch of those do nothing, except under BKCL's rules.
#include "collectives.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "memory.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "python.h"

namespace emulator {
namespace {

constexpr size_t kNameBytes = 48;
constexpr const char* kReductionNames[] = {"sum", "avg", "max", "min", "product"};

// The dtypes that the vendor's library takes, and the words for its other rules.
bool LibraryHas(const std::string& word) {
  static const auto& words = *[] {
    std::istringstream text(CallPython("collective_rules"));
    auto* found = new std::set<std::string>;
    for (std::string next; text >> next;) found->insert(next);
    return found;
  }();
  return words.count(word);
}

// Reduces `parts` consecutive arrays of `count` values into one.
template <typename T, typename Accumulator = T>
void Reduce(const void* input, size_t parts, size_t count, C_CCLReduceOp op, void* output) {
  const T* values = static_cast<const T*>(input);
  for (size_t i = 0; i < count; ++i) {
    auto total = static_cast<Accumulator>(values[i]);
    for (size_t part = 1; part < parts; ++part) {
      const auto value = static_cast<Accumulator>(values[part * count + i]);
      const bool is_nan = value != value;
      if (op == SUM) total += value;
      if (op == PRODUCT) total *= value;
      if (op == MAX && (is_nan || value > total)) total = value;
      if (op == MIN && (is_nan || value < total)) total = value;
    }
    static_cast<T*>(output)[i] = static_cast<T>(total);
  }
}

struct Element {
  const char* name;
  size_t bytes;
  decltype(&Reduce<float>) reduce;
};

Element KnownElement(C_DataType type) {
  switch (type) {
    case BOOL: return {"bool", 1, Reduce<bool, int>};
    case UINT8: return {"uint8", 1, Reduce<uint8_t, int>};
    case INT8: return {"int8", 1, Reduce<int8_t, int>};
    case INT16: return {"int16", 2, Reduce<int16_t, int>};
    case INT32: return {"int32", 4, Reduce<int32_t, int64_t>};
    case INT64: return {"int64", 8, Reduce<int64_t>};
    case FLOAT16: return {"float16", 2, Reduce<phi::dtype::float16, float>};
    case BFLOAT16: return {"bfloat16", 2, Reduce<phi::dtype::bfloat16, float>};
    case FLOAT32: return {"float32", 4, Reduce<float>};
    case FLOAT64: return {"float64", 8, Reduce<double>};
    default: Fail("collectives take bool, uint8, signed integers and real floats. Cast first.");
  }
}

Element ElementOf(C_DataType type) {
  const Element element = KnownElement(type);
  if (!LibraryHas(element.name)) {
    Fail("the collectives of " + DeviceType() + " do not take " + element.name + ". Cast first.");
  }
  return element;
}

// The transfers of a batch, each with its source and destination.
using Queued = std::pair<std::pair<size_t, size_t>, std::function<void()>>;
thread_local std::vector<Queued> batch;
thread_local int open_batches = 0;

C_Status StartBatch() {
  open_batches += LibraryHas("one_stream");
  return C_SUCCESS;
}

// A batch's transfers proceed together. One order on all ranks has the same effect.
C_Status EndBatch() {
  if (open_batches == 0 || --open_batches > 0) return C_SUCCESS;
  auto transfers = std::exchange(batch, {});
  std::stable_sort(transfers.begin(), transfers.end(),
                   [](const Queued& a, const Queued& b) { return a.first < b.first; });
  for (const Queued& transfer : transfers) transfer.second();
  return C_SUCCESS;
}

using Group = std::shared_ptr<Communicator>;

std::mutex& groups_mutex = *new std::mutex;
auto& groups = *new std::map<std::string, Group>;

Communicator& Unwrap(C_CCLComm handle) { return *reinterpret_cast<Communicator*>(handle); }

// One call, in blocks of `count` values. Copies of it share the group and the memory that it uses.
class Call {
 public:
  Call(const std::string& name, C_CCLComm handle, size_t count, C_DataType type, C_Stream stream)
      : group_(FindGroup(Unwrap(handle).name())),
        count_(count),
        element_(ElementOf(type)),
        stream_(LibraryHas("one_stream") ? CurrentStream(DeviceOf(stream)) : stream),
        amount_(" of " + std::to_string(count) + " " + element_.name) {
    // Paddle joins and splits lists of tensors on the stream that it has named.
    Follow(stream_, stream);
    step_ = Launch(stream_, name, handle);
    Follow(stream, stream_);
  }

  size_t rank() const { return group_->rank(); }
  size_t size() const { return group_->size(); }

  Call& Uses(Use use, const void* data, size_t blocks = 1) {
    memory_.push_back(Touch(step_, use, data, blocks * bytes()));
    return *this;
  }

  Call& ReducesIn32Bits(C_DataType type) {
    if (type == INT64) element_.reduce = Reduce<int64_t, int32_t>;
    if (type == FLOAT64) element_.reduce = Reduce<double, float>;
    return *this;
  }

  // The host stands in for the current stream, so there a failure is raised by the call itself.
  C_Status Run(std::function<void(const Call&)> work) const {
    if (stream_ == CurrentStream(DeviceOf(stream_))) {
      AwaitTurn(step_);
      work(*this);
    } else {
      RunInBackground(step_, [call = *this, work] { work(call); });
    }
    return C_SUCCESS;
  }

  // Sends each rank the input, or with `scatter` its own block of it, and collects theirs.
  void Collect(void* input, bool scatter, void* output) const {
    std::vector<Message> messages;
    for (size_t peer = 0; peer < size(); ++peer) {
      void* part = Block(input, scatter ? peer : 0);
      if (peer == rank()) {
        std::memmove(Block(output, peer), part, bytes());
      } else {
        messages.push_back(Part(Message::kSend, peer, part));
        messages.push_back(Part(Message::kReceive, peer, Block(output, peer)));
      }
    }
    group_->Exchange(messages, seconds_);
  }

  // A null output takes part without keeping the result.
  void CollectAndReduce(void* input, bool scatter, C_CCLReduceOp op, void* output) const {
    std::vector<char> parts(size() * bytes());
    Collect(input, scatter, parts.data());
    if (output) element_.reduce(parts.data(), size(), count_, op, output);
  }

  void Spread(void* data, size_t root) const {
    std::vector<Message> messages;
    if (rank() != root) messages.push_back(Part(Message::kReceive, root, data));
    for (size_t peer = 0; rank() == root && peer < size(); ++peer) {
      if (peer != root) messages.push_back(Part(Message::kSend, peer, data));
    }
    group_->Exchange(messages, seconds_);
  }

  void Transfer(Message::Direction direction, size_t peer, void* data) const {
    group_->Meet({direction, peer, data, bytes(), amount_}, seconds_);
  }

 private:
  size_t bytes() const { return count_ * element_.bytes; }
  void* Block(void* buffer, size_t index) const {
    return static_cast<char*>(buffer) + index * bytes();
  }
  Message Part(Message::Direction direction, size_t peer, void* data) const {
    return {direction, peer, data, bytes(), step_.name + amount_};
  }

  Group group_;
  size_t count_;
  Element element_;
  C_Stream stream_;
  Step step_;
  std::string amount_;
  double seconds_ = TimeoutSeconds();
  std::vector<std::shared_ptr<const void>> memory_;
};

std::string Reducing(const std::string& name, C_CCLReduceOp op) {
  if (op == AVG) Fail("the vendors' libraries cannot average. Sum, and then divide.");
  return name + " " + kReductionNames[op];
}

C_Status NewName(C_CCLRootId* id) {
  std::random_device random;
  std::memset(id->data, 0, id->sz);
  std::snprintf(static_cast<char*>(id->data), id->sz, "vendor_layers-%08x%08x%08x", random(),
                random(), random());
  return C_SUCCESS;
}

C_Status Join(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* handle) {
  const char* name = static_cast<const char*>(id->data);
  const auto group = std::make_shared<Communicator>(std::string(name, strnlen(name, id->sz)), rank,
                                                    size);
  *handle = reinterpret_cast<C_CCLComm>(group.get());
  const std::lock_guard lock(groups_mutex);
  groups[group->name()] = group;
  return C_SUCCESS;
}

C_Status ReduceToRoot(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                      size_t root, C_CCLComm handle, C_Stream stream) {
  Call call(Reducing("reduce to " + std::to_string(root), op), handle, count, type, stream);
  if (call.rank() != root) output = nullptr;
  return call.Uses(kRead, input).Uses(kWrite, output).Run([=](const Call& call) {
    call.CollectAndReduce(input, /*scatter=*/false, op, output);
  });
}

C_Status Broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm handle,
                   C_Stream stream) {
  Call call("broadcast from " + std::to_string(root), handle, count, type, stream);
  return call.Uses(call.rank() == root ? kRead : kWrite, data).Run([=](const Call& call) {
    call.Spread(data, root);
  });
}

template <Message::Direction kDirection>
C_Status Transfer(void* data, size_t count, C_DataType type, size_t peer, C_CCLComm handle,
                  C_Stream stream) {
  constexpr bool kSends = kDirection == Message::kSend;
  Call call(kSends ? "send" : "receive", handle, count, type, stream);
  call.Uses(kSends ? kRead : kWrite, data);
  const auto run = [=] { call.Run([=](const Call& call) { call.Transfer(kDirection, peer, data); }); };
  if (open_batches > 0) {
    batch.push_back({{kSends ? call.rank() : peer, kSends ? peer : call.rank()}, run});
  } else {
    run();
  }
  return C_SUCCESS;
}

}  // namespace

Group FindGroup(const std::string& name) {
  const std::lock_guard lock(groups_mutex);
  const auto found = groups.find(name);
  return found == groups.end() ? nullptr : found->second;
}

C_Status AllReduce(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                   C_CCLComm handle, C_Stream stream) {
  Call call(Reducing("all_reduce", op), handle, count, type, stream);
  if (LibraryHas("narrow_all_reduce")) call.ReducesIn32Bits(type);
  return call.Uses(kRead, input).Uses(kWrite, output).Run([=](const Call& call) {
    call.CollectAndReduce(input, /*scatter=*/false, op, output);
  });
}

C_Status ReduceScatter(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                       C_CCLComm handle, C_Stream stream) {
  Call call(Reducing("reduce_scatter", op), handle, count, type, stream);
  return call.Uses(kRead, input, call.size()).Uses(kWrite, output).Run([=](const Call& call) {
    call.CollectAndReduce(input, /*scatter=*/true, op, output);
  });
}

C_Status AllGather(void* input, void* output, size_t count, C_DataType type, C_CCLComm handle,
                   C_Stream stream) {
  Call call("all_gather", handle, count, type, stream);
  return call.Uses(kRead, input).Uses(kWrite, output, call.size()).Run([=](const Call& call) {
    call.Collect(input, /*scatter=*/false, output);
  });
}

void AddCollectives(C_DeviceInterface* table) {
  table->xccl_get_unique_id_size = [](size_t* size) {
    *size = kNameBytes;
    return C_SUCCESS;
  };
  table->xccl_get_unique_id = NewName;
  table->xccl_comm_init_rank = Join;
  table->xccl_destroy_comm = [](C_CCLComm handle) {
    const std::lock_guard lock(groups_mutex);
    groups.erase(std::string(Unwrap(handle).name()));
    return C_SUCCESS;
  };
  table->xccl_get_comm_name = [](C_CCLComm handle, char* name) {
    std::snprintf(name, kNameBytes, "%s", Unwrap(handle).name().c_str());
    CallPython("note_call", {"get_comm_name"});
    return C_SUCCESS;
  };
  if (!LibraryHas("names")) table->xccl_get_comm_name = nullptr;
  table->xccl_all_reduce = AllReduce;
  table->xccl_reduce_scatter = ReduceScatter;
  table->xccl_reduce = ReduceToRoot;
  table->xccl_all_gather = AllGather;
  table->xccl_broadcast = Broadcast;
  table->xccl_send = Transfer<Message::kSend>;
  table->xccl_recv = Transfer<Message::kReceive>;
  table->xccl_group_start = StartBatch;
  table->xccl_group_end = EndBatch;
}

// For BKCL's stand-in, since a plug-in's process group never starts a batch of a user's transfers.
extern "C" void emulator_start_batch() { StartBatch(); }

// Returns why it failed, if it did.
extern "C" const char* emulator_end_batch() {
  thread_local std::string failure;
  try {
    EndBatch();
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

}  // namespace emulator
