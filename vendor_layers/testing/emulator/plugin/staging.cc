#include "staging.h"

#include <cstring>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_context.h"
#include "transport.h"

namespace emulator {
namespace {

// A CPU context that draws from the device's generator: the one that paddle.get_rng_state,
// recompute and fleet's tracker save and restore.
const phi::DeviceContext& HostContext(const phi::DeviceContext& device) {
  thread_local const auto context = [] {
    const auto* cpu = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
    auto created = std::make_unique<phi::CPUContext>(phi::CPUPlace());
    created->SetAllocator(&cpu->GetAllocator());
    created->SetHostAllocator(&cpu->GetHostAllocator());
    created->SetZeroAllocator(&cpu->GetZeroAllocator());
    created->SetHostZeroAllocator(&cpu->GetHostZeroAllocator());
    created->SetHostGenerator(cpu->GetHostGenerator());
    return created;
  }();
  // A process group's own context has no generator, so ask the device's main one.
  const auto* main = phi::DeviceContextPool::Instance().Get(device.GetPlace());
  context->SetGenerator(main->GetGenerator());
  return *context;
}

}  // namespace

Staging::Staging(const Route& route, const phi::DeviceContext& device)
    : route_(route), device_(device), context_(HostContext(device)) {}

const DenseTensor& Staging::Stage(const DenseTensor& input) {
  const bool is_float = Is16Bit(input.dtype()) || input.dtype() == DataType::FLOAT32;
  // Widening would hide a mismatch that a real kernel refuses.
  if (route_.widens && !route_.takes_mixed_types && is_float && input.dtype() != route_.type) {
    Fail(route_.name + " got both " + phi::DataTypeToString(route_.type) + " and " +
         phi::DataTypeToString(input.dtype()) + " tensors. Cast them to one type.");
  }
  return TwinOf(input, /*is_input=*/true).host;
}

paddle::optional<DenseTensor> Staging::Stage(const paddle::optional<DenseTensor>& input) {
  if (!input) return paddle::none;
  return Stage(*input);
}

std::vector<const DenseTensor*> Staging::Stage(const std::vector<const DenseTensor*>& inputs) {
  std::vector<const DenseTensor*> staged;
  for (const DenseTensor* input : inputs) staged.push_back(input ? &Stage(*input) : nullptr);
  return staged;
}

DenseTensor* Staging::Stage(DenseTensor* output) {
  if (!output) return nullptr;
  Twin& twin = TwinOf(*output, /*is_input=*/false);
  twin.output = output;
  return &twin.host;
}

std::vector<DenseTensor*> Staging::Stage(const std::vector<DenseTensor*>& outputs) {
  std::vector<DenseTensor*> staged;
  for (DenseTensor* output : outputs) staged.push_back(Stage(output));
  return staged;
}

DataType Staging::Stage(DataType type) const {
  return route_.widens && Is16Bit(type) ? DataType::FLOAT32 : type;
}

Staging::Twin& Staging::TwinOf(const DenseTensor& tensor, bool is_input) {
  for (Twin& twin : twins_) {
    if (twin.original == &tensor) return twin;
  }
  const DataType type = Stage(tensor.dtype());
  const bool has_memory = tensor.Holder() && tensor.Holder()->ptr();
  DenseTensor host(has_memory ? HostView(tensor.Holder()) : nullptr, tensor.meta());
  if (type != tensor.dtype()) {
    host = is_input && has_memory ? Cast(host, type)
                                  : DenseTensor(Memory(), {type, tensor.dims()});
  }
  if (is_input && !has_memory && type != DataType::UNDEFINED && tensor.numel() >= 0) {
    // Paddle frees an input whose values a gradient does not need, more eagerly on an NPU than
    // the CPU's kernels expect.
    context_.Alloc(&host, type);
  }
  return twins_.emplace_back(Twin{&tensor, host});
}

Staging::Memory Staging::HostView(const Memory& memory) {
  for (const auto& [device, host] : views_) {
    if (device == memory) return host;
  }
  auto host = std::make_shared<phi::Allocation>(memory->ptr(), memory->size(), phi::CPUPlace());
  views_.emplace_back(memory, host);
  return host;
}

DenseTensor Staging::Cast(const DenseTensor& tensor, DataType type) const {
  using Signature = void (*)(const phi::DeviceContext&, const DenseTensor&, DataType, DenseTensor*);
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, tensor.dtype());
  const auto& kernel = phi::KernelFactory::Instance().SelectKernel("cast", key);
  DenseTensor result(Memory(), phi::DenseTensorMeta(type, tensor.dims()));
  kernel.GetVariadicKernelFn<Signature>()(context_, tensor, type, &result);
  return result;
}

void Staging::Commit() {
  for (Twin& twin : twins_) {
    DenseTensor* output = twin.output;
    if (!output || !twin.host.Holder()) continue;
    const bool narrows = route_.widens && Is16Bit(output->dtype());
    const DenseTensor result = narrows ? Cast(twin.host, output->dtype()) : twin.host;
    if (output->Holder() && result.Holder() == HostView(output->Holder())) {
      output->set_meta(result.meta());  // The kernel wrote in place.
      continue;
    }
    output->Resize(result.dims());
    void* memory = device_.Alloc(output, result.dtype());
    if (result.numel() > 0) {
      std::memmove(memory, result.data(), result.numel() * phi::SizeOf(result.dtype()));
    }
  }
}

void RunPacked(const Route& route, phi::KernelContext* call) {
  Staging staging(route, call->GetDeviceContext<phi::DeviceContext>());
  phi::KernelContext staged(const_cast<phi::DeviceContext*>(&staging.context()));
  for (size_t i = 0; i < call->InputsSize(); ++i) {
    const auto* input = static_cast<const DenseTensor*>(call->MutableInputAt(i));
    staged.EmplaceBackInputWithoutSetRange(input ? &staging.Stage(*input) : nullptr);
  }
  for (size_t i = 0; i < call->OutputsSize(); ++i) {
    staged.EmplaceBackOutputWithoutSetRange(staging.Stage(call->MutableOutputAt<DenseTensor>(i)));
  }
  const phi::KernelArgsDef& arguments = route.cpu_kernel.args_def();
  for (size_t i = 0; i < arguments.input_defs().size(); ++i) {
    staged.AssignInputRange(std::pair(call->InputRangeAt(i)), i);
  }
  for (size_t i = 0; i < arguments.output_defs().size(); ++i) {
    staged.AssignOutputRange(std::pair(call->OutputRangeAt(i)), i);
  }
  for (size_t i = 0; i < call->AttrsSize(); ++i) staged.EmplaceBackAttr(call->AttrAt(i));
  route.cpu_kernel(&staged);
  staging.Commit();
}

}  // namespace emulator
