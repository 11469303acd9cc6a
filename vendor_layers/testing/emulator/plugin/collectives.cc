// Paddle's XCCL callbacks. Every rank sends its part straight to each rank that needs it, and
// reductions add in rank order, so all ranks get the same bits on every run.
#include <cstdio>
#include <cstring>
#include <list>
#include <random>
#include <utility>
#include <vector>

#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "plugin.h"
#include "transport.h"

namespace emulator {
namespace {

constexpr size_t kNameBytes = 48;
constexpr const char* kReductionNames[] = {"sum", "avg", "max", "min", "product"};

// Reduces `parts` consecutive arrays of `count` values into one.
template <typename T, typename Accumulator = T>
void Reduce(const void* input, size_t parts, size_t count, C_CCLReduceOp op, void* output) {
  const T* values = static_cast<const T*>(input);
  for (size_t i = 0; i < count; ++i) {
    auto total = static_cast<Accumulator>(values[i]);
    for (size_t part = 1; part < parts; ++part) {
      const auto value = static_cast<Accumulator>(values[part * count + i]);
      const bool is_nan = value != value;
      if (op == SUM || op == AVG) total += value;
      if (op == PRODUCT) total *= value;
      if (op == MAX && (is_nan || value > total)) total = value;
      if (op == MIN && (is_nan || value < total)) total = value;
    }
    if (op == AVG) total /= static_cast<Accumulator>(parts);
    static_cast<T*>(output)[i] = static_cast<T>(total);
  }
}

struct Element {
  const char* name;
  size_t bytes;
  decltype(&Reduce<float>) reduce;
};

Element ElementOf(C_DataType type) {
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

Communicator& Unwrap(C_CCLComm handle) { return *reinterpret_cast<Communicator*>(handle); }

// The messages of one call, in blocks of `count` values.
class Call {
 public:
  Call(const std::string& name, C_CCLComm handle, size_t count, C_DataType type)
      : group_(Unwrap(handle)),
        count_(count),
        element_(ElementOf(type)),
        label_(name + " of " + std::to_string(count) + " " + element_.name) {}

  size_t bytes() const { return count_ * element_.bytes; }
  void* Block(void* buffer, size_t index) const {
    return static_cast<char*>(buffer) + index * bytes();
  }
  Message Send(size_t peer, const void* data) const {
    return {Message::kSend, &group_, peer, const_cast<void*>(data), bytes(), label_};
  }
  Message Receive(size_t peer, void* data) const {
    return {Message::kReceive, &group_, peer, data, bytes(), label_};
  }

  // Sends each rank the input, or with `scatter` its own block of it, and collects theirs.
  void Collect(void* input, bool scatter, void* output) const {
    std::vector<Message> messages;
    for (size_t peer = 0; peer < group_.size(); ++peer) {
      const void* part = Block(input, scatter ? peer : 0);
      if (peer == group_.rank()) {
        std::memmove(Block(output, peer), part, bytes());
      } else {
        messages.push_back(Send(peer, part));
        messages.push_back(Receive(peer, Block(output, peer)));
      }
    }
    Exchange(messages);
  }

  // A null output takes part without keeping the result.
  void CollectAndReduce(void* input, bool scatter, C_CCLReduceOp op, void* output) const {
    std::vector<char> parts(group_.size() * bytes());
    Collect(input, scatter, parts.data());
    if (output) element_.reduce(parts.data(), group_.size(), count_, op, output);
  }

 private:
  Communicator& group_;
  size_t count_;
  Element element_;
  std::string label_;
};

// Sends and receives between group_start and group_end, which must progress together.
struct Batch {
  int depth = 0;
  std::vector<Message> messages;
  std::list<std::vector<char>> copies;
};
thread_local Batch batch;

C_Status Post(Message message) {
  if (batch.depth == 0) {
    Exchange({message});
    return C_SUCCESS;
  }
  if (message.direction == Message::kSend) {
    // Paddle may free a temporary tensor before the batch ends.
    const char* data = static_cast<const char*>(message.data);
    message.data = batch.copies.emplace_back(data, data + message.bytes).data();
  }
  batch.messages.push_back(std::move(message));
  return C_SUCCESS;
}

C_Status EndBatch() {
  if (batch.depth == 0) return C_ERROR;
  if (--batch.depth == 0) {
    Batch finished;
    std::swap(finished, batch);
    Exchange(finished.messages);
  }
  return C_SUCCESS;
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
  *handle = reinterpret_cast<C_CCLComm>(
      new Communicator(std::string(name, strnlen(name, id->sz)), rank, size));
  return C_SUCCESS;
}

C_Status AllReduce(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                   C_CCLComm handle, C_Stream) {
  const Call call(std::string("all_reduce ") + kReductionNames[op], handle, count, type);
  call.CollectAndReduce(input, /*scatter=*/false, op, output);
  return C_SUCCESS;
}

C_Status ReduceScatter(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                       C_CCLComm handle, C_Stream) {
  const Call call(std::string("reduce_scatter ") + kReductionNames[op], handle, count, type);
  call.CollectAndReduce(input, /*scatter=*/true, op, output);
  return C_SUCCESS;
}

C_Status ReduceToRoot(void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                      size_t root, C_CCLComm handle, C_Stream) {
  const Call call("reduce to " + std::to_string(root) + " " + kReductionNames[op], handle, count,
                  type);
  const bool is_root = Unwrap(handle).rank() == root;
  call.CollectAndReduce(input, /*scatter=*/false, op, is_root ? output : nullptr);
  return C_SUCCESS;
}

C_Status AllGather(void* input, void* output, size_t count, C_DataType type, C_CCLComm handle,
                   C_Stream) {
  Call("all_gather", handle, count, type).Collect(input, /*scatter=*/false, output);
  return C_SUCCESS;
}

C_Status Broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm handle,
                   C_Stream) {
  const Call call("broadcast from " + std::to_string(root), handle, count, type);
  const Communicator& group = Unwrap(handle);
  std::vector<Message> messages;
  if (group.rank() == root) {
    for (size_t peer = 0; peer < group.size(); ++peer) {
      if (peer != root) messages.push_back(call.Send(peer, data));
    }
  } else {
    messages.push_back(call.Receive(root, data));
  }
  Exchange(messages);
  return C_SUCCESS;
}

C_Status AllToAll(const void** inputs, const size_t* input_counts, const C_DataType* input_types,
                  void** outputs, const size_t* output_counts, const C_DataType* output_types,
                  size_t rank, size_t size, C_CCLComm handle, C_Stream) {
  std::vector<Message> messages;
  for (size_t peer = 0; peer < size; ++peer) {
    const Call sent("all_to_all", handle, input_counts[peer], input_types[peer]);
    const Call received("all_to_all", handle, output_counts[peer], output_types[peer]);
    if (peer != rank) {
      messages.push_back(sent.Send(peer, inputs[peer]));
      messages.push_back(received.Receive(peer, outputs[peer]));
    } else if (sent.bytes() == received.bytes()) {
      std::memmove(outputs[peer], inputs[peer], sent.bytes());
    } else {
      Fail("all_to_all must receive from its own rank as much as it sends there.");
    }
  }
  Exchange(messages);
  return C_SUCCESS;
}

C_Status Send(void* data, size_t count, C_DataType type, size_t peer, C_CCLComm handle, C_Stream) {
  return Post(Call("send/recv", handle, count, type).Send(peer, data));
}

C_Status Receive(void* data, size_t count, C_DataType type, size_t peer, C_CCLComm handle,
                 C_Stream) {
  return Post(Call("send/recv", handle, count, type).Receive(peer, data));
}

}  // namespace

void AddCollectives(C_DeviceInterface* table) {
  table->xccl_get_unique_id_size = [](size_t* size) {
    *size = kNameBytes;
    return C_SUCCESS;
  };
  table->xccl_get_unique_id = NewName;
  table->xccl_comm_init_rank = Join;
  table->xccl_destroy_comm = [](C_CCLComm handle) {
    delete reinterpret_cast<Communicator*>(handle);
    return C_SUCCESS;
  };
  table->xccl_get_comm_name = [](C_CCLComm handle, char* name) {
    std::snprintf(name, kNameBytes, "%s", Unwrap(handle).name().c_str());
    return C_SUCCESS;
  };
  table->xccl_all_reduce = AllReduce;
  table->xccl_reduce_scatter = ReduceScatter;
  table->xccl_reduce = ReduceToRoot;
  table->xccl_all_gather = AllGather;
  table->xccl_broadcast = Broadcast;
  table->xccl_all_to_all = AllToAll;
  table->xccl_send = Send;
  table->xccl_recv = Receive;
  table->xccl_group_start = [] {
    ++batch.depth;
    return C_SUCCESS;
  };
  table->xccl_group_end = EndBatch;
}

}  // namespace emulator
